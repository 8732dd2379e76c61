"""Randomness is derived from where it is used, so no generator's state is ever saved."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on all of `parts`, alike in every process and release."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def splitmix64(
    seeds: NDArray[np.uint64] | np.uint64, numbers: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Return the draws of SplitMix64 that have the given `numbers` in the streams of `seeds`.

    `seeds` is broadcast to the shape of `numbers`. NumPy's own generators would not do, since it
    does not promise the same streams in every version.
    """
    x = numbers * np.uint64(0x9E3779B97F4A7C15)
    x += seeds
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x
