"""The switch that makes the layers compute in a way that can be exported.

Their shortcuts for a CPU, and their branches on sizes, would hold for the example's length alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_is_on = False  # Compiled code could not read a ContextVar.


def is_enabled() -> bool:
    """True while the layers are to compute in their exportable form."""
    return _is_on


@contextmanager
def enabled() -> Iterator[None]:
    """Make the layers compute in their exportable form within this context."""
    global _is_on
    _is_on = True
    try:
        yield
    finally:
        _is_on = False
