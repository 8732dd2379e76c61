"""Cutting audio of any length into windows: at its pauses, and else with an overlap.

Everything but digital silence is in a window's samples. A pause has windows of its own, so that
the speech beside it is heard much as a training utterance is.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_core.audio import Samples
from asr_core.inference.windows.levels import Levels, digital_silences, quietest
from asr_core.inference.windows.pauses import Pause, find_pauses

_CONTEXT_SECONDS = 2.0  # on each side of a cut in unbroken speech, and a fifth of a window at most
_SIGHT_SECONDS = 1.5  # a pause is known only with so much of the audio before and after it
_SPEAKER_SIGHT_SECONDS = 5.0  # and a change of speaker with so much
_NEAR_SECONDS = 20.0  # a longer window is searched further only if it has no pause so near
_QUIET_SECONDS = 0.3
_SAME_CUT_SECONDS = 0.3  # by so much the last cut's place may move, when it is found again
_SILENCE_SECONDS = 0.15  # within a pause, shorter digital silence is heard with the sound around it
_UPSETTING_SECONDS = 0.45  # with less digital silence, a short recording is heard as in training


class Window(NamedTuple):
    """Places are in samples of the recording."""

    start: int  # the shares from `start` to `end` follow each other without a gap
    end: int
    first: int  # where `samples` begin: at `start`, or before it to overlap
    samples: Samples  # what the model hears, which is nothing for digital silence
    rate: int
    is_pause: bool = False  # whether its level shows no speech
    foreground: float | None = None  # of the `Levels` around it, unless it is a whole recording

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def heard(self) -> tuple[float, float]:
        """From when to when, in seconds."""
        return self.first / self.rate, (self.first + len(self.samples)) / self.rate


class _Cut(NamedTuple):
    """The next stretch of speech. What it leaves of the share, before and after, is a pause."""

    first: int
    last: int
    end: int  # of the share


def windows(
    blocks: Iterable[Samples],
    rate: int,
    seconds: float,
    *,
    whole_if_short: bool = True,
    avoids_silence: bool = False,
    bridges_pauses: bool = False,
) -> Iterator[Window]:
    """Neither the share nor the samples of any are longer than `seconds`.

    `avoids_silence` is for features that are normalised, which digital silence would upset.
    `bridges_pauses` is for a model that gains from context: a window then goes on over brief
    pauses while the voice stays the same.
    """
    size = max(5, round(seconds * rate))
    sight = round((_SPEAKER_SIGHT_SECONDS if bridges_pauses else _SIGHT_SECONDS) * rate)
    context = min(round(_CONTEXT_SECONDS * rate), size // 5)
    blocks, held = iter(blocks), np.zeros(0, np.float32)
    if whole_if_short:
        held = _filled(held, blocks, size + 1)
        is_upset = avoids_silence and digital_silences(held, _UPSETTING_SECONDS * rate)
        if 0 < len(held) <= size and not is_upset:
            yield Window(0, len(held), 0, held, rate)
            return
    base = start = first = 0  # `held` begins at `base`, from which the other two count
    reach = nearest = min(size, round(_NEAR_SECONDS * rate))
    while start < len(held := _filled(held, blocks, start + reach + sight)):
        seen = held[: start + reach + sight]
        levels = Levels.of(seen, rate)
        pauses = find_pauses(
            seen, rate, levels, avoids_silence=avoids_silence, bridges=bridges_pauses
        )
        fresh = start + round(_SAME_CUT_SECONDS * rate)
        pauses = [pause for pause in pauses if pause.start < pause.end or pause.start > fresh]
        if bridges_pauses:
            pauses = _unbridged(pauses, fresh, first + reach, len(seen))
        cut = _next_cut(seen, pauses, rate, start, first, reach, context)
        if cut.last > cut.end and reach < size:
            reach = min(size, 2 * reach)
            continue
        foreground = levels.foreground
        for window in _windows_of(cut, held, start, base, rate):
            yield window._replace(foreground=foreground)
        dropped = max(0, cut.end - max(context, sight))
        held, base, start, reach = held[dropped:], base + dropped, cut.end - dropped, nearest
        first = start - context if cut.last > cut.end else start


def _windows_of(cut: _Cut, held: Samples, start: int, base: int, rate: int) -> Iterator[Window]:
    """Yield the speech of a share, and the pauses on both sides. `held` begins at `base`."""
    speech_start = max(start, min(cut.first, cut.end))
    speech_end = max(speech_start, min(cut.last, cut.end))
    yield from _pause_windows(held[start:speech_start], base + start, rate)
    if speech_start < speech_end:
        speech = held[cut.first : cut.last].copy()
        yield Window(base + speech_start, base + speech_end, base + cut.first, speech, rate)
    yield from _pause_windows(held[speech_end : cut.end], base + speech_end, rate)


def _pause_windows(samples: Samples, start: int, rate: int) -> Iterator[Window]:
    """Split a pause into its digital silence and the sound around that."""
    silences = digital_silences(samples, max(2, min(len(samples), _SILENCE_SECONDS * rate)))
    edges = [0, *(edge for silence in silences for edge in silence), len(samples)]
    for number, (first, end) in enumerate(pairwise(edges)):
        if first < end:
            is_silence = number % 2 == 1
            heard = samples[first : first if is_silence else end].copy()
            yield Window(start + first, start + end, start + first, heard, rate, is_pause=True)


def _filled(held: Samples, blocks: Iterator[Samples], size: int) -> Samples:
    parts, count = [held], len(held)
    while count < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts) if parts[1:] else held


def _unbridged(pauses: list[Pause], start: int, limit: int, length: int) -> list[Pause]:
    """Keep the pauses that need a cut. Of the others, keep the one that best ends a full window."""

    def merit(pause: Pause) -> tuple[bool, int]:
        return pause.start - start > (limit - start) // 2, pause.end - pause.start

    needed = [pause for pause in pauses if not pause.may_be_bridged]
    if length <= limit or any(start < pause.start <= limit for pause in needed):
        return needed
    others = [pause for pause in pauses if start < pause.start <= limit]
    return sorted(needed + sorted(others, key=merit)[-1:])


def _next_cut(
    samples: Samples,
    pauses: list[Pause],
    rate: int,
    start: int,
    first: int,
    size: int,
    context: int,
) -> _Cut:
    limit = min(start + size, len(samples))
    for begins, ends, _ in pauses:
        if begins <= start + rate // 50:  # they are found to within a step
            first = max(first, ends)
        elif begins <= min(limit, first + size):
            return _Cut(first, begins, min(ends, limit))
    if first >= limit:
        return _Cut(limit, limit, limit)
    if len(samples) <= min(start, first) + size:
        return _Cut(first, len(samples), len(samples))
    if first > start + size // 3:  # the pause gets a share of its own
        return _Cut(first, first, first)
    # Not near the start, for progress.
    low, high = max(start, first) + size // 4, min(start, first) + size - context
    cut = low + quietest(samples[low:high], round(_QUIET_SECONDS * rate))
    return _Cut(first, cut + context, cut)


def cut_again(window: Window) -> Iterator[Window]:
    """Shorter ones with the same share between them."""
    start = window.start
    for part in windows([window.samples], window.rate, window.seconds / 2):
        is_last = part.end == len(window.samples) or window.first + part.end >= window.end
        end = window.end if is_last else window.first + part.end
        if end > start:
            is_pause = window.is_pause or part.is_pause
            first = window.first + part.first
            yield Window(start, end, first, part.samples, part.rate, is_pause, window.foreground)
            start = end
