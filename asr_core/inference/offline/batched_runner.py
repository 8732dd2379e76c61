"""Running a model over the windows of any number of recordings, in batches that fit in memory."""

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
from asr_core.inference.recordings import Audio, Recording, open_recording
from asr_core.inference.windows import Window, split_window, windows
from asr_core.models.base import SpeechModel
from asr_core.system.oom import is_onednn_failure, is_out_of_memory

log = logging.getLogger(__name__)
MIN_WINDOW_SECONDS = 1.0
_POOL_BATCHES = 4  # So many batches are read ahead, to bucket the windows by length.
_MAX_PADDING_RATIO = 1.25
_MIN_ITEM_SECONDS = 0.1  # Any item counts as this long, which bounds the size of a pool or a batch.
_Marker = TypeVar("_Marker")
Progress = Callable[[float], object]  # It takes each fraction of a recording that has been read.
Decode = Callable[[Any], list[Any]]  # It takes the model's output, and gives a result for each row.


class WindowOutput(NamedTuple):
    """The model's output for one window."""

    window: Window
    scores: Scores | None = None  # None if the window is silent, or the model has no CTC
    decoded: Any = None  # the result of the `Decode` function

    @property
    def frame_edges(self) -> Floats:
        """The (frames + 1,) times in seconds between which the frames lie."""
        num_frames = len(self.scores.tokens) if self.scores else 0
        return np.linspace(*self.window.span, num_frames + 1)


@dataclass
class BatchedRunner:
    """A model with its features, which cuts recordings into windows and runs them in batches."""

    model: SpeechModel
    extractor: FeatureExtractor
    device: torch.device
    window_seconds: float
    batch_seconds: float  # This includes the padding, and falls when memory runs out.

    def read_windows(
        self, audio: Audio, rate: int | None, progress: Progress | None, whole_if_short: bool = True
    ) -> Iterator[Window]:
        """Open a recording, and yield its windows.

        Args:
            audio: A file, or samples.
            rate: The rate of the samples in Hz.
            progress: Called after each window with the fraction of the recording that it covers.
            whole_if_short: Whether a recording that fits in one window is left uncut.
        """
        with open_recording(audio, rate) as recording:
            for window in self.cut_windows(recording, whole_if_short):
                yield window
                if progress:
                    progress((window.end - window.start) / max(1, recording.samples))

    def cut_windows(self, recording: Recording, whole_if_short: bool = True) -> Iterator[Window]:
        """Cut an open `recording` as suits the model. `whole_if_short` is as in `read_windows`."""
        return windows(
            recording.blocks,
            recording.rate,
            self.window_seconds,
            whole_if_short=whole_if_short,
            avoids_silence=self.extractor.amplifies_silence,
            bridges_pauses=self.model.prefers_long_windows,
        )

    def run(
        self, items: Iterable[Window | _Marker], decode: Decode | None = None
    ) -> Iterator[WindowOutput | _Marker]:
        """Yield the output of each window among `items`, in order, with the result of `decode`.

        An item that is no window is passed through, so a caller can mark where a recording ends.
        """
        pool: list[Window | _Marker] = []
        seconds = 0.0
        for item in items:
            pool.append(item)
            seconds += max(item.seconds if isinstance(item, Window) else 0.0, _MIN_ITEM_SECONDS)
            if seconds >= _POOL_BATCHES * self.batch_seconds:
                yield from self._run_pool(pool, decode)
                pool = []
                seconds = 0.0
        yield from self._run_pool(pool, decode)

    def run_single(self, window: Window, decode: Decode | None) -> Iterator[WindowOutput]:
        """Run and `decode` one `window`. If it does not fit, yield the outputs of shorter ones."""
        if _is_silent(window):
            yield WindowOutput(window)
        elif outputs := self._try_batch([window], decode):
            yield from outputs
        elif window.seconds < MIN_WINDOW_SECONDS:
            raise Refused(f"Even {window.seconds:.1f} s of audio do not fit in the memory.")
        else:
            log.warning(f"Out of memory on {window.seconds:.1f} s, so that is cut again.")
            for part in split_window(window):
                yield from self.run_single(part, decode)

    def _run_pool(
        self, pool: list[Window | _Marker], decode: Decode | None
    ) -> Iterator[WindowOutput | _Marker]:
        outputs = self._run_buckets(pool, decode)
        for index, item in enumerate(pool):
            if not isinstance(item, Window):
                yield item
            elif index in outputs:
                yield outputs[index]
            else:
                yield from self.run_single(item, decode)

    def _run_buckets(
        self, pool: list[Window | _Marker], decode: Decode | None
    ) -> dict[int, WindowOutput]:
        """Run the windows that can share a batch, and return their outputs by index in `pool`."""
        audible = {
            index: item
            for index, item in enumerate(pool)
            if isinstance(item, Window) and not _is_silent(item)
        }
        waiting = sorted(audible, key=lambda index: -audible[index].seconds)
        outputs: dict[int, WindowOutput] = {}
        while waiting:
            longest = audible[waiting[0]].seconds
            max_rows = max(1, int(self.batch_seconds / max(longest, _MIN_ITEM_SECONDS)))
            rows = [
                index
                for index in waiting[:max_rows]
                if _MAX_PADDING_RATIO * audible[index].seconds >= longest
            ]
            if len(rows) > 1:
                batch_outputs = self._try_batch([audible[index] for index in rows], decode)
                if not batch_outputs:
                    self.batch_seconds = len(rows) * longest / 2
                    continue
                outputs.update(zip(rows, batch_outputs, strict=True))
            waiting = waiting[len(rows) :]
        return outputs

    @torch.no_grad()
    def _try_batch(self, batch: list[Window], decode: Decode | None) -> list[WindowOutput] | None:
        """Return the output of each window, or None if memory runs out."""
        try:
            rows = [self._extract_features(window) for window in batch]
            features = pad_sequence(rows, batch_first=True).to(self.device)
            output = self.model(features, torch.tensor([len(row) for row in rows]))
            scores: Sequence[Scores | None] = [None] * len(batch)
            ctc_output = self.model.ctc_log_probs(output)
            if ctc_output:
                log_probs, lengths = ctc_output
                scores = Scores.from_batch(log_probs, lengths.tolist())
            decoded = decode(output) if decode else [None] * len(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if is_onednn_failure(error):  # oneDNN would go on failing, even with enough memory.
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            return None
        return list(map(WindowOutput, batch, scores, decoded))

    def _extract_features(self, window: Window) -> torch.Tensor:
        samples = audio.resample(window.samples, window.rate, self.extractor.config.sampling_rate)
        return self.extractor.for_pause(samples) if window.is_pause else self.extractor(samples)


def _is_silent(window: Window) -> bool:
    return not len(window.samples) or not np.ptp(window.samples)
