"""Running a model over the windows of any number of recordings, in batches that fit."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from asr_core import audio
from asr_core.decoding.forced import Floats, Scores
from asr_core.errors import Refused
from asr_core.features.extractor import FeatureExtractor
from asr_core.inference.recordings import Audio, Recording, opened
from asr_core.inference.windows import Window, cut_again, windows
from asr_core.models.base import SpeechModel
from asr_core.system.oom import is_onednn_failure, is_out_of_memory

log = logging.getLogger(__name__)
SHORTEST_WINDOW_SECONDS = 1.0
_SORTED_BATCHES = 4  # so much is read ahead, that windows of like length can be put together
_MOST_PADDING = 1.25
_Mark = TypeVar("_Mark")
Progress = Callable[[float], object]  # is told of each share of a recording that has been read
Work = Callable[[Any], list[Any]]  # It takes the model's output, and gives a result for each row.


class WindowOutput(NamedTuple):
    window: Window
    scores: Scores | None = None  # None: the window is silent, or the model has no CTC
    found: Any = None  # by the `Work`

    @property
    def edges(self) -> Floats:
        """(frames + 1,): the times between which its frames lie."""
        return np.linspace(*self.window.heard, 1 + (len(self.scores.tokens) if self.scores else 0))


@dataclass
class BatchedRunner:
    model: SpeechModel
    extractor: FeatureExtractor
    device: torch.device
    window_seconds: float
    batch_seconds: float  # with the padding. It falls when memory runs out.

    def windows_of(
        self, audio: Audio, rate: int | None, progress: Progress | None, whole_if_short: bool = True
    ) -> Iterator[Window]:
        with opened(audio, rate) as recording:
            for window in self.cut(recording, whole_if_short):
                yield window
                if progress:
                    progress((window.end - window.start) / max(1, recording.samples))

    def cut(self, recording: Recording, whole_if_short: bool = True) -> Iterator[Window]:
        return windows(
            recording.blocks,
            recording.rate,
            self.window_seconds,
            whole_if_short=whole_if_short,
            avoids_silence=self.extractor.amplifies_silence,
            bridges_pauses=self.model.prefers_long_windows,
        )

    def hear(
        self, items: Iterable[Window | _Mark], work: Work | None = None
    ) -> Iterator[WindowOutput | _Mark]:
        """In the same order. What is no window is passed on, to mark where a recording ends."""
        pool, seconds = list[Window | _Mark](), 0.0
        for item in items:
            pool.append(item)
            seconds += max(item.seconds if isinstance(item, Window) else 0.0, 0.1)
            if seconds >= _SORTED_BATCHES * self.batch_seconds:
                yield from self._hear_pool(pool, work)
                pool, seconds = [], 0.0
        yield from self._hear_pool(pool, work)

    def hear_alone(self, window: Window, work: Work | None) -> Iterator[WindowOutput]:
        """A window that does not fit is cut again."""
        if _is_silent(window):
            yield WindowOutput(window)
        elif heard := self._try([window], work):
            yield from heard
        elif window.seconds < SHORTEST_WINDOW_SECONDS:
            raise Refused(f"Even {window.seconds:.1f} s of audio do not fit in the memory.")
        else:
            log.warning(f"Out of memory on {window.seconds:.1f} s, so that is cut again.")
            for part in cut_again(window):
                yield from self.hear_alone(part, work)

    def _hear_pool(
        self, pool: list[Window | _Mark], work: Work | None
    ) -> Iterator[WindowOutput | _Mark]:
        sounds = {n: x for n, x in enumerate(pool) if isinstance(x, Window) and not _is_silent(x)}
        waiting, done = sorted(sounds, key=lambda n: -sounds[n].seconds), dict[int, WindowOutput]()
        while waiting:
            longest = sounds[waiting[0]].seconds
            fitting = waiting[: max(1, int(self.batch_seconds / max(longest, 0.1)))]
            rows = [n for n in fitting if _MOST_PADDING * sounds[n].seconds >= longest]
            if len(rows) > 1:
                if not (heard := self._try([sounds[n] for n in rows], work)):
                    self.batch_seconds = len(rows) * longest / 2
                    continue
                done.update(zip(rows, heard, strict=True))
            waiting = waiting[len(rows) :]
        for number, item in enumerate(pool):
            if not isinstance(item, Window):
                yield item
            else:
                yield from [done[number]] if number in done else self.hear_alone(item, work)

    @torch.no_grad()
    def _try(self, batch: list[Window], work: Work | None) -> list[WindowOutput] | None:
        """None if memory runs out."""
        try:
            rows = [self._features(window) for window in batch]
            features = pad_sequence(rows, batch_first=True).to(self.device)
            output = self.model(features, torch.tensor([len(row) for row in rows]))
            scores: Sequence[Scores | None] = [None] * len(batch)
            if ctc := self.model.ctc_log_probs(output):
                log_probs, lengths = ctc
                scores = Scores.of_batch(log_probs, lengths.tolist())
            found = work(output) if work else [None] * len(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if is_onednn_failure(error):  # it would go on failing
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            return None
        return list(map(WindowOutput, batch, scores, found))

    def _features(self, window: Window) -> torch.Tensor:
        samples = audio.resample(window.samples, window.rate, self.extractor.config.sampling_rate)
        return self.extractor.for_pause(samples) if window.is_pause else self.extractor(samples)


def _is_silent(window: Window) -> bool:
    return not len(window.samples) or not np.ptp(window.samples)
