"""Giving each line of a transcript its times and its confidence."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from asr_core.decoding.band import Integers
from asr_core.decoding.forced import (
    MAX_SKIPPABLE_LINE_TOKENS,
    DeviationCosts,
    Floats,
    Path,
    force_align,
)
from asr_core.errors import Refused
from asr_core.inference.align import wildcards
from asr_core.inference.align.result import Alignment, Line, LineDetails
from asr_core.inference.align.spelling import EncodedLine, TextEncoder
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.align.written import WrittenLine, WrittenTranscript
from asr_core.inference.words import extend_words, round_inwards, time_by_path
from asr_core.tokenizer import UNKNOWN

_MARGIN_SECONDS = 0.35
_NEARBY_SECONDS = 1.0  # Unclaimed speech so near a line may be a part of it.
_LABEL_SECONDS = 2.0  # A label that is spoken comes so soon before the rest of its line.
_COST_SCALE = 4.0  # A confidence is exp(-cost / this).
_MIN_FOUND_CONFIDENCE = 1e-4


def align(
    timeline: Timeline, transcript: WrittenTranscript, text_encoder: TextEncoder
) -> Alignment:
    """Find the lines of `transcript` in the frames of `timeline`. `text_encoder` gives tokens."""
    written = transcript.lines
    labels = [text_encoder(line.label) for line in written]
    encoded_lines = [text_encoder(line.speech) for line in written]
    path, label_frames, frames = _search(timeline, labels, encoded_lines)
    spoken_labels = _find_spoken_labels(written, label_frames, frames, timeline)
    details = []
    speaker = None
    for number, line in enumerate(written):
        speech = line.speech
        if not transcript.has_turns:
            speaker = None
        if line.label and line.speaker in spoken_labels:
            speech = line.label + line.speech
            encoded_lines[number] = labels[number].followed_by(encoded_lines[number])
            frames[number] = np.concatenate([label_frames[number], frames[number]])
        elif line.speaker:
            speaker = line.speaker
        encoded = encoded_lines[number]
        details.append(
            LineDetails(speech, speaker, bool(encoded.words), UNKNOWN not in encoded.tokens)
        )
    lines = [Line(None, None, 0.0, line.text, []) for line in written]
    if path is not None:
        timer = _LineTimer(timeline, path, encoded_lines, frames, text_encoder.silent_tokens)
        lines = [timer.time_line(number, line) for number, line in enumerate(lines)]
    return Alignment(lines, details, timeline.duration)


def _search(
    timeline: Timeline, labels: list[EncodedLine], encoded_lines: list[EncodedLine]
) -> tuple[Path | None, list[Integers], list[Integers]]:
    """Return the path, and its frames for each label and each line. A label need not be spoken."""
    units = [unit for pair in zip(labels, encoded_lines, strict=True) for unit in pair]
    frames = [np.full((len(unit.tokens), 2), -1) for unit in units]
    known = [number for number, unit in enumerate(units) if unit.has_known_word]
    if not len(timeline.starts) or not known:
        return None, frames[::2], frames[1::2]
    parts: list[list[int]] = []
    optional = []
    for number in known:
        if number % 2 == 0:
            optional.append(len(parts))
        parts += _split_line(units[number])
    path = force_align(
        timeline.scores, parts, DeviationCosts(pauses=timeline.pauses, optional=optional)
    )
    if path is None:
        raise Refused("The model's output is not finite. Take another checkpoint.")
    ends = accumulate(len(units[number].tokens) for number in known)
    for number, end in zip(known, ends, strict=True):
        frames[number] = path.frames[end - len(units[number].tokens) : end]
    return path, frames[::2], frames[1::2]


def _split_line(encoded: EncodedLine) -> Iterator[list[int]]:
    """Split a long line into parts, each of which the search may pass over."""
    count = math.ceil(len(encoded.tokens) / (MAX_SKIPPABLE_LINE_TOKENS * 2 // 3))
    starts = np.array([word.first for word in encoded.words])
    first = 0
    for number in range(1, count):
        even = number * len(encoded.tokens) // count
        nearest = int(starts[abs(starts - even).argmin()])
        cut = nearest if abs(nearest - even) < MAX_SKIPPABLE_LINE_TOKENS // 6 else even
        yield encoded.tokens[first:cut]
        first = cut
    yield encoded.tokens[first:]


def _find_spoken_labels(
    written: list[WrittenLine], labels: list[Integers], lines: list[Integers], timeline: Timeline
) -> set[str | None]:
    """Return the names that are spoken more often than not, as "Question:" is in a dictation."""
    votes = Counter[str | None]()
    for line, label, frames in zip(written, labels, lines, strict=True):
        if not line.label:
            continue
        span = _span(frames)
        label_span = _span(label)
        if label_span and span:
            delay = timeline.starts[span[0]] - timeline.ends[label_span[1] - 1]
            votes[line.speaker] += 1 if delay <= _LABEL_SECONDS else -1
        elif span or not len(frames):
            votes[line.speaker] += 1 if label_span else -1
    return {speaker for speaker, count in votes.items() if count > 0}


def _span(frames: Integers) -> tuple[int, int] | None:
    """Return the first frame and the end of those tokens that have been found."""
    found = frames[frames[:, 0] >= 0]
    return (int(found[:, 0].min()), int(found[:, 1].max())) if len(found) else None


class _LineTimer:
    """The lines on their frames, and what each frame costs if the text is right."""

    def __init__(
        self,
        timeline: Timeline,
        path: Path,
        encoded_lines: list[EncodedLine],
        frames: list[Integers],
        silent_tokens: Sequence[int],
    ) -> None:
        self._timeline = timeline
        self._path = path
        self._encoded_lines = encoded_lines
        self._frames = frames
        # A frame without a letter should be silent. A space or a comma more or less is no fault.
        self._costs: Floats = np.concatenate(
            [part.min_cost(np.isin(part.tokens, silent_tokens)) for part in timeline.scores]
        )
        is_speech = self._costs > 0
        wildcards.widen_wildcards(
            encoded_lines, frames, timeline, np.flatnonzero(is_speech), silent_tokens
        )
        self._is_taken = np.zeros(len(is_speech), bool)
        for encoded, line_frames in zip(encoded_lines, frames, strict=True):
            for token, (first, end) in zip(encoded.tokens, line_frames.tolist(), strict=True):
                if first >= 0 and token not in silent_tokens:
                    self._costs[first:end] = 0 if token == UNKNOWN else path.costs[first:end]
            span = _span(line_frames)
            if span:
                self._is_taken[slice(*span)] = True
                is_speech[[span[0], span[1] - 1]] = True
        self._speech = np.flatnonzero(is_speech)

    def time_line(self, number: int, missing: Line) -> Line:
        """Return the line with that `number`, or `missing` if it has not been found."""
        encoded = self._encoded_lines[number]
        frames = self._frames[number]
        path = self._path._replace(frames=frames)
        words = time_by_path(encoded.words, path, self._timeline.starts, self._timeline.ends)
        span = _span(frames)
        if not words or not span:
            return missing
        start, end = self._add_margins(*span)
        confidence = _MIN_FOUND_CONFIDENCE
        if encoded.has_known_word and (frames >= 0).all():
            cost = self._timeline.worst_stretch(self._costs, *self._add_surroundings(*span))[1]
            confidence = max(confidence, round(float(np.exp(-cost / _COST_SCALE)), 4))
        return Line(start, end, confidence, missing.text, extend_words(words, end))

    def _times_around(self, first: int, end: int, seconds: float) -> tuple[float, float]:
        """Return the times so many seconds around those frames, but within their windows."""
        timeline = self._timeline
        earliest = max(timeline.starts[first] - seconds, timeline.window_span_at(first)[0])
        latest = min(timeline.ends[end - 1] + seconds, timeline.window_span_at(end - 1)[1])
        return earliest, latest

    def _add_margins(self, first: int, end: int) -> tuple[float, float]:
        """Return a line's times. They reach halfway to other speech, and not into a pause."""
        timeline = self._timeline
        start = timeline.starts[first]
        stop = timeline.ends[end - 1]
        earliest, latest = self._times_around(first, end, _MARGIN_SECONDS)
        before, after = self._speech.searchsorted([first, end])
        if before > 0:
            earliest = max(earliest, (timeline.ends[self._speech[before - 1]] + start) / 2)
        if after < len(self._speech):
            latest = min(latest, (stop + timeline.starts[self._speech[after]]) / 2)
        return round_inwards(earliest, latest)

    def _add_surroundings(self, first: int, end: int) -> tuple[int, int]:
        """Widen a line's frames up to the other lines, so that a word that it lacks shows."""
        timeline = self._timeline
        earliest, latest = self._times_around(first, end, _NEARBY_SECONDS)
        while first > 0 and not self._is_taken[first - 1] and timeline.ends[first - 1] > earliest:
            first -= 1
        while end < len(self._costs) and not self._is_taken[end] and timeline.starts[end] < latest:
            end += 1
        return first, end
