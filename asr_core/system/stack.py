"""Memory for Python's call stack, taken before a cap can deny it.

From 3.11 on, Python maps 16 kB whenever its calls go about a hundred deeper, and unmaps them on
the way back. If a cap denies that, 3.11 drops a reference to the function that it was calling. The
error looks like any other failed allocation, but a later call of that function is a segfault.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Python rounds a block of its stack up to a power of two. A frame with this many slots takes just
# over half of 1 MB, and the rest holds some thousands of ordinary frames.
_SLOTS = 1 << 16


def call_with_stack_reserved(function: Callable[[], T]) -> T:
    """Return `function()`, whose calls in this thread need no further memory for their frames."""
    sys._getframe()  # A traceback needs this object, which is as large as the frame.
    return function()


call_with_stack_reserved.__code__ = call_with_stack_reserved.__code__.replace(co_stacksize=_SLOTS)
