"""Finding the stretches of a window in which something sounds, but the model has given no words.

Parakeet TDT v3 may fall silent for a whole window, or from where the speaker changes. Given such a
stretch by itself, it finds the words.
"""

from collections.abc import Iterator, Sequence

from asr_core.inference.windows import Window
from asr_core.inference.windows.levels import Levels, find_quietest
from asr_core.inference.words import Word

_MIN_SOUND_SECONDS = 1.0  # Breaths and the ends of words make for about half as much.
_QUIET_SECONDS = 0.3  # A window is halved in the middle of a quiet stretch of this length.


def find_gaps(words: Sequence[Word], window: Window) -> Iterator[Window]:
    """Yield a window for each loud stretch between the `words`, which are in the order of time.

    A `window` that has no words at all is halved, since it would give none again.
    """
    if window.is_pause or window.seconds < _MIN_SOUND_SECONDS:
        return
    levels = Levels.measure(window.samples, window.rate)
    foreground = levels.foreground
    if window.foreground is not None:
        foreground = max(foreground, window.foreground)
    is_loud = levels.smoothed > foreground
    times = [time for word in words for time in (word.start, word.end)]
    edges = [0, *(round(time * window.rate) - window.first for time in times), len(window.samples)]
    for first, end in zip(edges[::2], edges[1::2], strict=True):
        loud_samples = levels.step * is_loud[first // levels.step : end // levels.step].sum()
        if loud_samples < _MIN_SOUND_SECONDS * window.rate:
            continue
        if words:
            yield _cut_out(window, first, end, foreground)
        else:
            middle = _find_middle(window)
            yield _cut_out(window, first, middle, foreground)
            yield _cut_out(window, middle, end, foreground)


def _find_middle(window: Window) -> int:
    """Return the index of the quietest place in the central half of the samples."""
    quarter = len(window.samples) // 4
    central = window.samples[quarter : 3 * quarter]
    return quarter + find_quietest(central, round(_QUIET_SECONDS * window.rate))


def _cut_out(window: Window, first: int, end: int, foreground: float) -> Window:
    start = window.first + first
    samples = window.samples[first:end]
    return Window(start, start + len(samples), start, samples, window.rate, foreground=foreground)
