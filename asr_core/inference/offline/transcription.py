"""Long-form transcription: searching each window, and merging the words of those that overlap."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr_core.decoding.candidates import Candidate, Emission, Weights, best_candidate
from asr_core.decoding.forced import Path, force_align
from asr_core.errors import Refused
from asr_core.inference.offline.batched_runner import BatchedRunner, Progress, WindowOutput
from asr_core.inference.offline.gaps import find_gaps
from asr_core.inference.offline.strays import split_strays
from asr_core.inference.recordings import Audio
from asr_core.inference.transcript import Segment, Transcript
from asr_core.inference.windows import Window
from asr_core.inference.words import (
    Word,
    decode_words,
    extend_words,
    join_words,
    time_by_emissions,
    time_by_path,
)
from asr_core.models.interfaces import Search
from asr_core.tokenizer import Tokenizer

_AMPLE_GAP_SECONDS = 0.1
_SHORT_PAUSE_SECONDS = 2.0
_MAX_RETRIES = 3


class _Part(NamedTuple):
    """A window's words, without its samples. Times are in seconds."""

    start: float  # of the stretch that the window owns
    end: float
    audio_start: float  # of the audio that the model was given
    audio_end: float
    words: list[Word]
    strays: Sequence[Word] = ()
    is_pause: bool = False


class _EndOfRecording(NamedTuple):
    """The marker after a recording's last window, with the refusal if it could not be read."""

    problem: Refused | None = None


class Transcriber:
    """The offline search over whole recordings, which gives words with their times."""

    def __init__(
        self, runner: BatchedRunner, tokenizer: Tokenizer, search: Search, weights: Weights
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._search = search
        self._weights = weights

    def segments(self, audio: Audio, rate: int | None) -> Iterator[Segment]:
        """Yield the segments of `audio`, a file or samples at `rate` Hz, without reading ahead."""

        def parts() -> Iterator[_Part]:
            for window in self._runner.read_windows(audio, rate, None):
                for output in self._runner.run_single(window, self.decode_best):
                    yield self._make_part(output)

        return _make_segments(_merge_overlaps(parts()))

    def transcripts(
        self, recordings: Iterable[Audio], rate: int | None, progress: Progress | None
    ) -> Iterator[Transcript | Refused]:
        """Yield a transcript or a refusal for each of the `recordings`, which share batches.

        `rate` is the sampling rate of those that are arrays. `progress` is called with each
        fraction of a recording that has been read.
        """

        def items() -> Iterator[Window | _EndOfRecording]:
            for audio in recordings:
                try:
                    yield from self._runner.read_windows(audio, rate, progress)
                except Refused as refusal:
                    yield _EndOfRecording(refusal)
                else:
                    yield _EndOfRecording()

        parts: list[_Part] = []
        for item in self._runner.run(items(), self.decode_best):
            if isinstance(item, WindowOutput):
                parts.append(self._make_part(item))
            else:
                yield item.problem or _make_transcript(parts)
                parts = []

    def decode_best(self, output: Any) -> list[Candidate]:
        """Search the model's `output` for a batch, and return the best candidate of each row."""
        return [
            best_candidate(each, self._weights) for each in self._search(output, [self._weights])
        ]

    def _make_part(self, output: WindowOutput) -> _Part:
        window = output.window
        start = window.start / window.rate
        end = window.end / window.rate
        words, strays = self.find_words(output)
        strays = extend_words(
            [word for word in strays if start <= word.start < end], window.span[1]
        )
        return _Part(start, end, *window.span, words, strays, window.is_pause)

    def find_words(
        self, output: WindowOutput, retries: int = _MAX_RETRIES
    ) -> tuple[list[Word], list[Word]]:
        """Return the words and the strays in an `output` that `decode_best` has decoded.

        For a model that may skip speech, gaps are decoded again, up to `retries` levels deep.
        """
        found = self._time_words(output)
        words = found
        strays: list[Word] = []
        # A word is judged by the audio at its time, so that time must be more than an estimate.
        if found and (output.scores or output.decoded.emissions):
            words, strays = split_strays(found, output.window)
        if not (retries and self._runner.model.may_skip_speech):
            return words, strays
        for gap in find_gaps(found, output.window):
            for retried in self._runner.run_single(gap, self.decode_best):
                more_words, more_strays = self.find_words(retried, retries - 1)
                words = _add_words(words, more_words, retried.window)
                strays = _add_words(strays, more_strays, retried.window)
        return words, strays

    def _time_words(self, output: WindowOutput) -> list[Word]:
        best = output.decoded
        if not best:
            return []
        tokens = best.tokens or self._tokenizer.encode(best.text)
        if not tokens:
            return []
        if output.scores:
            # CTC also times a transducer's words: one that is offline may emit them at any time.
            edges = output.frame_edges
            path = force_align([output.scores], [tokens]) or Path.uniform(
                len(edges) - 1, len(tokens)
            )
            return time_by_path(decode_words(self._tokenizer, tokens), path, edges[:-1], edges[1:])
        audio_start, audio_end = output.window.span
        emissions = best.emissions
        frame_seconds = self._runner.model.frame_seconds
        if not emissions:  # Nothing tells when the tokens came, so they share the window evenly.
            emissions = [Emission(n, best.acoustic / len(tokens)) for n in range(len(tokens))]
            frame_seconds = (audio_end - audio_start) / len(tokens)
        return time_by_emissions(
            self._tokenizer, tokens, emissions, lambda frame: audio_start + frame * frame_seconds
        )


def _add_words(words: list[Word], more: list[Word], window: Window) -> list[Word]:
    """Merge into `words` those of `more` that begin in the stretch which their `window` owns."""
    start = window.start / window.rate
    end = window.end / window.rate
    owned = [word for word in more if start <= word.start < end]
    return sorted(words + owned, key=lambda word: word.start)


def _make_transcript(parts: list[_Part]) -> Transcript:
    words = [word for part in _merge_overlaps(parts) for word in part.words]
    strays = [word for part in parts for word in part.strays]
    return Transcript(words, parts[-1].end if parts else 0.0, strays)


def _make_segments(parts: Iterable[_Part]) -> Iterator[Segment]:
    """Yield a segment for each part. A short pause without words joins the next segment."""
    start = end = 0.0
    for part in parts:
        end = part.end
        if part.words or not part.is_pause or end - start > _SHORT_PAUSE_SECONDS:
            yield Segment(start, end, join_words(part.words))
            start = end
    if start < end:
        yield Segment(start, end, "")


def _merge_overlaps(parts: Iterable[_Part]) -> Iterator[_Part]:
    """Where two parts overlap, leave each with the words whose middle is on its side of a seam."""
    previous = None
    for part in parts:
        if previous:
            if part.audio_start < previous.audio_end:
                seam = _find_seam(previous, part)
                before = [word for word in previous.words if word.start + word.end < 2 * seam]
                after = [word for word in part.words if word.start + word.end >= 2 * seam]
                previous = previous._replace(words=before)
                part = part._replace(words=after)
            limit = min([previous.audio_end, *(word.start for word in part.words)])
            yield _finish_part(previous, limit)
        previous = part
        if part.audio_end <= part.end:  # The next part does not overlap this one.
            yield _finish_part(part, part.audio_end)
            previous = None
    if previous:
        yield _finish_part(previous, previous.audio_end)


def _find_seam(before: _Part, after: _Part) -> float:
    """Return a time near the cut that is within no word of either, so none is lost or doubled."""
    cut = after.start
    times = np.linspace((after.audio_start + cut) / 2, (cut + before.audio_end) / 2, 201)
    clearance = np.full(len(times), _AMPLE_GAP_SECONDS)
    for word in (*before.words, *after.words):
        clearance = np.minimum(clearance, np.maximum(word.start - times, times - word.end))
    return float(times[(clearance - 0.01 * abs(times - cut)).argmax()])


def _finish_part(part: _Part, limit: float) -> _Part:
    words = [word._replace(spaced=True) for word in part.words[:1]] + part.words[1:]
    return part._replace(words=extend_words(words, limit))
