"""Filtering out stray words: those that a model hallucinates in noise.

A model that has only been trained on speech finds some words in babble, knocks and music. A word
with a high confidence always stays, however faint it is.
"""

from itertools import groupby

import numpy as np

from asr_core.inference.windows import Window
from asr_core.inference.windows.levels import Levels
from asr_core.inference.words import Word

_SURE_CONFIDENCE = 0.95
_BEFORE_SECONDS = 0.05  # A word's sound reaches so far beyond its tokens.
_AFTER_SECONDS = 0.1
_MIN_BACKGROUND_SECONDS = 2.0  # A shorter window may hold nothing but a word.
_LIKELY_CONFIDENCE = 0.35
_ISOLATION_SECONDS = 1.0
_LONG_RUN_SECONDS = 3.0


def split_strays(words: list[Word], window: Window) -> tuple[list[Word], list[Word]]:
    """Split the `words` of a `window` into those that stay and the stray ones."""
    if window.foreground is None or all(word.confidence >= _SURE_CONFIDENCE for word in words):
        return words, []
    strays = _find_faint_words(words, window, window.foreground)
    strays |= _find_unlikely_runs([word for word in words if word not in strays])
    spoken = [word for word in words if word not in strays]
    return spoken, [word for word in words if word in strays]


def _find_faint_words(words: list[Word], window: Window, foreground: float) -> set[Word]:
    """Find the unsure words whose sound stays below the `foreground` level in dB."""
    window_levels = Levels.measure(window.samples, window.rate)
    if window.seconds >= _MIN_BACKGROUND_SECONDS:  # Its background is louder if music has set in.
        foreground = max(foreground, window_levels.foreground)
    levels = window_levels.smoothed
    times = np.linspace(*window.span, len(levels), endpoint=False)
    faint = set()
    for word in words:
        in_word = (word.start - _BEFORE_SECONDS <= times) & (times < word.end + _AFTER_SECONDS)
        if word.confidence < _SURE_CONFIDENCE and levels[in_word].max(initial=-np.inf) < foreground:
            faint.add(word)
    return faint


def _find_unlikely_runs(words: list[Word]) -> set[Word]:
    """Find the runs of unlikely words that are long, or isolated from all other words."""
    unlikely = set()
    for is_likely, group in groupby(
        range(len(words)), lambda n: words[n].confidence >= _LIKELY_CONFIDENCE
    ):
        indices = list(group)
        run = words[indices[0] : indices[-1] + 1]
        previous_end = words[indices[0] - 1].end if indices[0] > 0 else -np.inf
        next_start = words[indices[-1] + 1].start if indices[-1] + 1 < len(words) else np.inf
        is_isolated = (
            min(run[0].start - previous_end, next_start - run[-1].end) >= _ISOLATION_SECONDS
        )
        if not is_likely and (is_isolated or run[-1].end - run[0].start >= _LONG_RUN_SECONDS):
            unlikely.update(run)
    return unlikely
