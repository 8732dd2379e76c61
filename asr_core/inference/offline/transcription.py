"""From windows to words: searching each, and joining those that overlap."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr_core.decoding.candidates import Candidate, Emission, Weights, best_of
from asr_core.decoding.forced import Path, force
from asr_core.errors import Refused
from asr_core.inference.offline.batched_runner import BatchedRunner, Progress, WindowOutput
from asr_core.inference.offline.strays import split_strays
from asr_core.inference.recordings import Audio
from asr_core.inference.transcript import Segment, Transcript
from asr_core.inference.windows import Window
from asr_core.inference.words import Word, drawn_out, emitted, text_of, timed, words_of
from asr_core.models.interfaces import Search
from asr_core.tokenizer import Tokenizer

_AMPLE_GAP_SECONDS = 0.1
_SHORT_PAUSE_SECONDS = 2.0


class _Part(NamedTuple):
    """A window's words, without its samples. Times are in seconds."""

    start: float  # of its share
    end: float
    first: float  # of what it has heard
    last: float
    words: list[Word]
    strays: Sequence[Word] = ()
    is_pause: bool = False


class _End(NamedTuple):
    problem: Refused | None = None


class Transcriber:
    def __init__(
        self, listener: BatchedRunner, tokenizer: Tokenizer, search: Search, weights: Weights
    ) -> None:
        self._listener = listener
        self._tokenizer = tokenizer
        self._search, self._weights = search, weights

    def segments(self, audio: Audio, rate: int | None) -> Iterator[Segment]:
        """Without reading ahead."""
        found = self._listener.windows_of(audio, rate, None)
        heard = (x for window in found for x in self._listener.hear_alone(window, self._best))
        return _segments(_joined(map(self._part, heard)))

    def transcripts(
        self, recordings: Iterable[Audio], rate: int | None, progress: Progress | None
    ) -> Iterator[Transcript | Refused]:
        def items() -> Iterator[Window | _End]:
            for audio in recordings:
                try:
                    yield from self._listener.windows_of(audio, rate, progress)
                except Refused as refusal:
                    yield _End(refusal)
                else:
                    yield _End()

        parts: list[_Part] = []
        for item in self._listener.hear(items(), self._best):
            if isinstance(item, WindowOutput):
                parts.append(self._part(item))
            else:
                yield item.problem or _transcript(parts)
                parts = []

    def _best(self, output: Any) -> list[Candidate]:
        return [best_of(each, self._weights) for each in self._search(output, [self._weights])]

    def _part(self, heard: WindowOutput) -> _Part:
        window = heard.window
        start = window.start / window.rate
        end = window.end / window.rate
        words = self._words(heard)
        strays: list[Word] = []
        # A word is judged by the audio at its time, so that time must be more than an estimate.
        if words and (heard.scores or heard.found.emissions):
            words, strays = split_strays(words, window)
        own = drawn_out([word for word in strays if start <= word.start < end], window.heard[1])
        return _Part(start, end, *window.heard, words, own, window.is_pause)

    def _words(self, heard: WindowOutput) -> list[Word]:
        best = heard.found
        tokens = best and (best.tokens or self._tokenizer.encode(best.text))
        if not tokens:
            return []
        words = words_of(self._tokenizer, tokens)
        if heard.scores:
            # CTC also times a transducer's words: one that is offline may emit them at any time.
            edges = heard.edges
            path = force([heard.scores], [tokens]) or Path.even(len(edges) - 1, len(tokens))
            return timed(words, path, edges[:-1], edges[1:])
        first, last = heard.window.heard
        emissions = best.emissions
        frame_seconds = self._listener.model.frame_seconds
        if not emissions:  # Nothing tells when the tokens came, so they share the window evenly.
            emissions = [Emission(n, best.acoustic / len(tokens)) for n in range(len(tokens))]
            frame_seconds = (last - first) / len(tokens)
        return emitted(words, emissions, lambda frame: first + frame * frame_seconds)


def _transcript(parts: list[_Part]) -> Transcript:
    words = [word for part in _joined(parts) for word in part.words]
    strays = [word for part in parts for word in part.strays]
    return Transcript(words, parts[-1].end if parts else 0.0, strays)


def _segments(parts: Iterable[_Part]) -> Iterator[Segment]:
    """Give a segment for each part, but that a short pause without words joins the next one."""
    start = end = 0.0
    for part in parts:
        end = part.end
        if part.words or not part.is_pause or end - start > _SHORT_PAUSE_SECONDS:
            yield Segment(start, end, text_of(part.words))
            start = end
    if start < end:
        yield Segment(start, end, "")


def _joined(parts: Iterable[_Part]) -> Iterator[_Part]:
    """Where two have heard the same audio, each keeps the words on its side of a seam."""
    held = None
    for part in parts:
        if held:
            if part.first < held.last:
                seam = _seam(held, part)
                held = held._replace(words=[x for x in held.words if x.start + x.end < 2 * seam])
                part = part._replace(words=[x for x in part.words if x.start + x.end >= 2 * seam])
            yield _finished(held, min([held.last, *(word.start for word in part.words)]))
        held = part
        if part.last <= part.end:  # the next one does not overlap it
            yield _finished(part, part.last)
            held = None
    if held:
        yield _finished(held, held.last)


def _seam(before: _Part, after: _Part) -> float:
    """A time near the cut that is between words for both, so that none is lost or doubled."""
    cut = after.start
    times = np.linspace((after.first + cut) / 2, (cut + before.last) / 2, 201)
    clearance = np.full(len(times), _AMPLE_GAP_SECONDS)
    for word in (*before.words, *after.words):
        clearance = np.minimum(clearance, np.maximum(word.start - times, times - word.end))
    return float(times[(clearance - 0.01 * abs(times - cut)).argmax()])


def _finished(part: _Part, limit: float) -> _Part:
    words = [word._replace(spaced=True) for word in part.words[:1]] + part.words[1:]
    return part._replace(words=drawn_out(words, limit))
