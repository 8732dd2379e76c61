"""Telling the words that a model makes of noise from those that somebody has said.

A model that has only been trained on speech finds some words in babble, knocks and music. A word
that it is sure of always stays, however faint it is.
"""

from itertools import groupby

import numpy as np

from asr_core.inference.windows import Window
from asr_core.inference.windows.levels import Levels
from asr_core.inference.words import Word

_SURE = 0.95
_BEFORE_SECONDS = 0.05  # a word's sound reaches so far beyond its tokens
_AFTER_SECONDS = 0.1
_OWN_BACKGROUND_SECONDS = 2.0  # a shorter window may hold nothing but a word
_LIKELY = 0.35
_APART_SECONDS = 1.0
_LONG_RUN_SECONDS = 3.0


def split_strays(words: list[Word], window: Window) -> tuple[list[Word], list[Word]]:
    """Return the words of a window that stay, and the stray ones."""
    if window.foreground is None or all(word.confidence >= _SURE for word in words):
        return words, []
    strays = _in_the_background(words, window, window.foreground)
    strays |= _without_a_likely_word([word for word in words if word not in strays])
    return [word for word in words if word not in strays], [x for x in words if x in strays]


def _in_the_background(words: list[Word], window: Window, foreground: float) -> set[Word]:
    """Find the unsure words whose sound is no louder than the background is now and then."""
    own_levels = Levels.of(window.samples, window.rate)
    if window.seconds >= _OWN_BACKGROUND_SECONDS:  # which is louder where music has set in
        foreground = max(foreground, own_levels.foreground)
    levels = own_levels.smoothed
    times = np.linspace(*window.heard, len(levels), endpoint=False)
    found = set()
    for word in words:
        own = levels[(word.start - _BEFORE_SECONDS <= times) & (times < word.end + _AFTER_SECONDS)]
        if word.confidence < _SURE and own.max(initial=-np.inf) < foreground:
            found.add(word)
    return found


def _without_a_likely_word(words: list[Word]) -> set[Word]:
    """Find the runs of unlikely words that go on for long, or stand apart from all other words."""
    found = set()
    for is_likely, group in groupby(range(len(words)), lambda n: words[n].confidence >= _LIKELY):
        places = list(group)
        run = words[places[0] : places[-1] + 1]
        earlier = words[places[0] - 1].end if places[0] > 0 else -np.inf
        later = words[places[-1] + 1].start if places[-1] + 1 < len(words) else np.inf
        is_apart = min(run[0].start - earlier, later - run[-1].end) >= _APART_SECONDS
        if not is_likely and (is_apart or run[-1].end - run[0].start >= _LONG_RUN_SECONDS):
            found.update(run)
    return found
