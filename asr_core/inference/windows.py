"""Cutting audio of any length into windows, at its quietest moments."""

from collections.abc import Iterable, Iterator

import numpy as np

from asr_core.audio import Samples

_PAUSE_SECONDS = 0.3


def windows(blocks: Iterable[Samples], rate: int, seconds: float) -> Iterator[Samples]:
    """All samples once, in order. No window is longer than `seconds`."""
    size, held = max(2, round(seconds * rate)), np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > size:
            # Not near the start, for progress, and not near the end, or a scrap could be left.
            start, stop = size // 3, size - size // 10
            cut = start + _quietest(held[start:stop], round(_PAUSE_SECONDS * rate))
            yield held[: max(1, cut)]
            held = held[max(1, cut) :]
    if len(held):
        yield held


def _quietest(samples: Samples, width: int) -> int:
    """The middle of the stretch of `width` samples that varies least."""
    width = max(1, min(width, len(samples) // 2))
    energy = np.cumsum(np.square(np.diff(samples, prepend=samples[0])), dtype=np.float64)
    return int((energy[width:] - energy[:-width]).argmin()) + width // 2 if len(samples) > 1 else 0
