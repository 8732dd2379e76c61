"""Randomness is derived from where it is used, so no generator's state is ever saved."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on all of `parts`, alike in every process and release."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
