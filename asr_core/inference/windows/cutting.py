"""Cutting audio of any length into windows: at its pauses, or else with an overlap.

Everything but digital silence is in a window's samples. A pause has windows of its own, so that the
speech beside it reaches the model much as a training utterance does.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_core.audio import Samples
from asr_core.inference.windows.levels import Levels, find_digital_silences, find_quietest
from asr_core.inference.windows.pauses import Pause, find_pauses

# The overlap on each side of a cut in unbroken speech. It is a fifth of a window at most.
_CONTEXT_SECONDS = 2.0
# A pause, or a change of speaker, is detected only with so much audio before and after it.
_LOOKAHEAD_SECONDS = 1.5
_SPEAKER_LOOKAHEAD_SECONDS = 5.0
# A longer window is searched further only if it has no pause within this time.
_INITIAL_REACH_SECONDS = 20.0
# Unbroken speech is cut in the middle of its quietest stretch of this length.
_QUIET_SECONDS = 0.3
# The last cut may move by so much when it is detected again.
_SAME_CUT_SECONDS = 0.3
# Within a pause, shorter digital silence stays in one window with the sound around it.
_MIN_SILENCE_SECONDS = 0.15
# With less digital silence than this, a short recording is left uncut, as it would be in training.
_MAX_UNCUT_SILENCE_SECONDS = 0.45


class Window(NamedTuple):
    """A piece of a recording for the model. Positions are in samples of the recording.

    Attributes:
        start: The start of the stretch that the window owns. Those stretches tile the recording.
        end: The end of that stretch.
        first: The position of `samples[0]`, which is `start`, or before it for an overlap.
        samples: The audio for the model, which is empty for digital silence.
        rate: The sampling rate in Hz.
        is_pause: Whether the level shows no speech.
        foreground: `Levels.foreground` of the audio around it, or None for an uncut recording.
    """

    start: int
    end: int
    first: int
    samples: Samples
    rate: int
    is_pause: bool = False
    foreground: float | None = None

    @property
    def seconds(self) -> float:
        """The duration of the samples."""
        return len(self.samples) / self.rate

    @property
    def span(self) -> tuple[float, float]:
        """The times in seconds at which the samples start and end."""
        return self.first / self.rate, (self.first + len(self.samples)) / self.rate


class _Cut(NamedTuple):
    """The next speech, from `first` to `last`. The rest of the audio up to `end` is a pause."""

    first: int
    last: int
    end: int  # where the next window's stretch starts


def windows(
    blocks: Iterable[Samples],
    rate: int,
    seconds: float,
    *,
    whole_if_short: bool = True,
    avoids_silence: bool = False,
    bridges_pauses: bool = False,
) -> Iterator[Window]:
    """Cut a recording into windows, holding little more than one of them in memory.

    Args:
        blocks: The mono samples, in blocks of any size.
        rate: The sampling rate in Hz.
        seconds: The limit on a window's samples, and on the stretch that it owns.
        whole_if_short: Whether a recording that fits in one window is left uncut.
        avoids_silence: Whether to cut out digital silence, which upsets normalised features.
        bridges_pauses: Whether a window goes on over brief pauses while the voice stays the same.
            That suits a model that gains from context.
    """
    size = max(5, round(seconds * rate))
    lookahead = round((_SPEAKER_LOOKAHEAD_SECONDS if bridges_pauses else _LOOKAHEAD_SECONDS) * rate)
    context = min(round(_CONTEXT_SECONDS * rate), size // 5)
    blocks = iter(blocks)
    buffer: Samples = np.zeros(0, np.float32)
    if whole_if_short:
        buffer = _fill(buffer, blocks, size + 1)
        has_silence = avoids_silence and find_digital_silences(
            buffer, _MAX_UNCUT_SILENCE_SECONDS * rate
        )
        if 0 < len(buffer) <= size and not has_silence:
            yield Window(0, len(buffer), 0, buffer, rate)
            return
    base = 0  # the buffer's position in the recording
    start = 0  # the next window's `start`, within the buffer
    first = 0  # its `first`, likewise
    initial_reach = min(size, round(_INITIAL_REACH_SECONDS * rate))
    reach = initial_reach
    while start < len(buffer := _fill(buffer, blocks, start + reach + lookahead)):
        visible = buffer[: start + reach + lookahead]
        levels = Levels.measure(visible, rate)
        pauses = find_pauses(
            visible, rate, levels, avoids_silence=avoids_silence, bridges=bridges_pauses
        )
        earliest_cut = start + round(_SAME_CUT_SECONDS * rate)
        pauses = [each for each in pauses if each.start < each.end or each.start > earliest_cut]
        if bridges_pauses:
            pauses = _drop_bridged_pauses(pauses, earliest_cut, first + reach, len(visible))
        cut = _find_next_cut(visible, pauses, rate, start, first, reach, context)
        overlaps = cut.last > cut.end
        if overlaps and reach < size:
            reach = min(size, 2 * reach)
            continue
        foreground = levels.foreground
        for window in _make_windows(cut, buffer, start, base, rate):
            yield window._replace(foreground=foreground)
        dropped = max(0, cut.end - max(context, lookahead))
        buffer = buffer[dropped:]
        base += dropped
        start = cut.end - dropped
        first = start - context if overlaps else start
        reach = initial_reach


def _make_windows(cut: _Cut, buffer: Samples, start: int, base: int, rate: int) -> Iterator[Window]:
    """Yield the speech of a cut, and the pauses on both sides. `buffer` begins at `base`."""
    speech_start = max(start, min(cut.first, cut.end))
    speech_end = max(speech_start, min(cut.last, cut.end))
    yield from _split_pause(buffer[start:speech_start], base + start, rate)
    if speech_start < speech_end:
        speech = buffer[cut.first : cut.last].copy()
        yield Window(base + speech_start, base + speech_end, base + cut.first, speech, rate)
    yield from _split_pause(buffer[speech_end : cut.end], base + speech_end, rate)


def _split_pause(samples: Samples, start: int, rate: int) -> Iterator[Window]:
    """Split a pause into its digital silence and the sound around that."""
    silences = find_digital_silences(
        samples, max(2, min(len(samples), _MIN_SILENCE_SECONDS * rate))
    )
    edges = [0, *(edge for silence in silences for edge in silence), len(samples)]
    for number, (first, end) in enumerate(pairwise(edges)):
        if first < end:
            is_silence = number % 2 == 1
            sound = (samples[:0] if is_silence else samples[first:end]).copy()
            yield Window(start + first, start + end, start + first, sound, rate, is_pause=True)


def _fill(buffer: Samples, blocks: Iterator[Samples], size: int) -> Samples:
    """Append blocks to `buffer` until it has `size` samples, or there are no more."""
    parts = [buffer]
    count = len(buffer)
    while count < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts) if len(parts) > 1 else buffer


def _drop_bridged_pauses(pauses: list[Pause], start: int, limit: int, length: int) -> list[Pause]:
    """Keep the pauses that need a cut. Of the others, keep the one that best ends a full window."""

    def score_pause(pause: Pause) -> tuple[bool, int]:
        return pause.start - start > (limit - start) // 2, pause.end - pause.start

    needed = [pause for pause in pauses if not pause.may_be_bridged]
    if length <= limit or any(start < pause.start <= limit for pause in needed):
        return needed
    others = [pause for pause in pauses if start < pause.start <= limit]
    return sorted(needed + sorted(others, key=score_pause)[-1:])


def _find_next_cut(
    samples: Samples,
    pauses: list[Pause],
    rate: int,
    start: int,
    first: int,
    size: int,
    context: int,
) -> _Cut:
    """Cut at the first pause within `size` samples, or else at a quiet place with an overlap."""
    limit = min(start + size, len(samples))
    for pause_start, pause_end, _ in pauses:
        if pause_start <= start + rate // 50:  # Pauses are accurate to about 20 ms.
            first = max(first, pause_end)
        elif pause_start <= min(limit, first + size):
            return _Cut(first, pause_start, min(pause_end, limit))
    if first >= limit:
        return _Cut(limit, limit, limit)
    if len(samples) <= min(start, first) + size:
        return _Cut(first, len(samples), len(samples))
    if first > start + size // 3:  # A long pause is cut off first, to leave room for the speech.
        return _Cut(first, first, first)
    # A cut near the start would make too little progress.
    low = max(start, first) + size // 4
    high = min(start, first) + size - context
    cut = low + find_quietest(samples[low:high], round(_QUIET_SECONDS * rate))
    return _Cut(first, cut + context, cut)


def split_window(window: Window) -> Iterator[Window]:
    """Split `window` into ones of half its length at most, which own the same stretch."""
    start = window.start
    for part in windows([window.samples], window.rate, window.seconds / 2):
        is_last = part.end == len(window.samples) or window.first + part.end >= window.end
        end = window.end if is_last else window.first + part.end
        if end > start:
            is_pause = window.is_pause or part.is_pause
            first = window.first + part.first
            yield Window(start, end, first, part.samples, part.rate, is_pause, window.foreground)
            start = end
