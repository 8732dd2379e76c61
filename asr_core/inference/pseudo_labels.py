"""Pseudo-labels: a model's transcript of a recording, in segments that can be trained on."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

from asr_core.inference.transcript import Transcript
from asr_core.inference.words import Word, join_words, round_inwards

_MAX_SECONDS = 20.0
_PAUSE_SECONDS = 2.0  # A segment of a long recording never spans such a pause.
_MARGIN_SECONDS = 0.5
_MIN_WORD_CONFIDENCE = 1e-4  # A confidence is rounded, and may be 0.


class PseudoLabel(NamedTuple):
    """A segment, with its times in seconds and the geometric mean of its words' confidences."""

    start: float
    end: float
    text: str
    confidence: float


def make_pseudo_labels(transcript: Transcript) -> list[PseudoLabel]:
    """Return the segments of `transcript` that have words. None lasts over 20 s, and none overlap.

    A recording that is short enough stays whole, so that its label does not depend on word times.
    """
    words = transcript.words
    if not words:
        return []
    if transcript.duration <= _MAX_SECONDS:
        return [_make_label(words, 0, transcript.duration)]
    pauses = [n for n in range(1, len(words)) if _gap_before(words, n) >= _PAUSE_SECONDS]
    groups: list[list[Word]] = []
    for first, end in pairwise([0, *pauses, len(words)]):
        groups += _split_at_gaps(words[first:end])
    middles = [(before[-1].end + after[0].start) / 2 for before, after in pairwise(groups)]
    labels = []
    limits = pairwise([0, *middles, transcript.duration])
    for group, (earliest, latest) in zip(groups, limits, strict=True):
        start = max(earliest, group[0].start - _MARGIN_SECONDS)
        stop = min(latest, group[-1].end + _MARGIN_SECONDS, start + _MAX_SECONDS)
        labels.append(_make_label(group, start, stop))
    return labels


def _split_at_gaps(words: list[Word]) -> Iterator[list[Word]]:
    """Split `words` at their widest gaps, away from the ends, until each group is short enough."""
    if len(words) == 1 or words[-1].end - words[0].start <= _MAX_SECONDS - 2 * _MARGIN_SECONDS:
        yield words
        return
    edge = math.ceil(len(words) / 10)
    cut = max(range(edge, len(words) - edge + 1), key=lambda n: _gap_before(words, n))
    yield from _split_at_gaps(words[:cut])
    yield from _split_at_gaps(words[cut:])


def _gap_before(words: list[Word], index: int) -> float:
    return words[index].start - words[index - 1].end


def _make_label(words: list[Word], start: float, end: float) -> PseudoLabel:
    confidence = geometric_mean(max(word.confidence, _MIN_WORD_CONFIDENCE) for word in words)
    return PseudoLabel(*round_inwards(start, end), join_words(words), round(confidence, 4))
