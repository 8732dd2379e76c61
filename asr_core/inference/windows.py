"""Cutting audio of any length into windows: in its pauses, and else with an overlap."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from asr_core.audio import Samples
from asr_core.inference.pauses import Span, digital_silences, find_pauses, quietest

_CONTEXT_SECONDS = 2.0  # on each side of a cut in unbroken speech, and a fifth of a window at most
_SIGHT_SECONDS = 1.5  # a pause is known only with so much of the audio before and after it
_NEAR_SECONDS = 20.0  # a longer window is searched further only if it has no pause so near
_QUIET_SECONDS = 0.3
_UPSETTING_SECONDS = 0.45  # with less digital silence, a short recording is heard as in training


class Window(NamedTuple):
    """Places are in samples of the recording."""

    start: int  # the shares from `start` to `end` follow each other without a gap
    end: int
    first: int  # where `samples` begin: after a pause, or before `start` to overlap
    samples: Samples  # what the model hears, perhaps nothing
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def heard(self) -> tuple[float, float]:
        """From when to when, in seconds."""
        return self.first / self.rate, (self.first + len(self.samples)) / self.rate


class _Cut(NamedTuple):
    first: int  # what is heard is from here
    last: int  # up to here
    end: int  # of the share


def windows(
    blocks: Iterable[Samples],
    rate: int,
    seconds: float,
    *,
    whole_if_short: bool = True,
    avoids_silence: bool = False,
) -> Iterator[Window]:
    """Neither the share nor the samples of any are longer than `seconds`.

    `avoids_silence` is for features that are normalised, which digital silence would upset.
    """
    size, sight = max(5, round(seconds * rate)), round(_SIGHT_SECONDS * rate)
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
        pauses = find_pauses(seen, rate, avoids_silence=avoids_silence)
        cut = _next_cut(seen, pauses, rate, start, first, reach, context)
        if cut.last > cut.end and reach < size:
            reach = min(size, 2 * reach)
            continue
        heard = held[cut.first : cut.last].copy()
        yield Window(base + start, base + cut.end, base + cut.first, heard, rate)
        dropped = max(0, cut.end - max(context, sight))
        held, base, start, reach = held[dropped:], base + dropped, cut.end - dropped, nearest
        first = start - context if cut.last > cut.end else start


def _filled(held: Samples, blocks: Iterator[Samples], size: int) -> Samples:
    parts, count = [held], len(held)
    while count < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts) if parts[1:] else held


def _next_cut(
    samples: Samples, pauses: list[Span], rate: int, start: int, first: int, size: int, context: int
) -> _Cut:
    limit = min(start + size, len(samples))
    for begins, ends in pauses:
        if begins <= start + rate // 50:  # they are found to within a step
            first = max(first, ends)
        elif begins <= min(limit, first + size):
            middle = ends if ends == len(samples) else (begins + ends) // 2
            return _Cut(first, begins, min(middle, limit))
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
            yield part._replace(start=start, end=end, first=window.first + part.first)
            start = end
