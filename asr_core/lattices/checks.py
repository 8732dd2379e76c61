"""Readable errors for k2's failed checks, of which those on a size count as out of memory."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import BinaryIO, ParamSpec, TypeVar

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

_GENERIC_MESSAGE = "Some bad things happened"
_PRINTED_CHECK = re.compile(r"\[F\] (.*?)(?:\[ Stack-Trace|\Z)", re.DOTALL)
_SIZE_CHECKS = (
    r"\(bytes\) <= max_bytes",  # the limit of K2_MAX_CPU_MEM_ALLOCATE
    r"Error: out of memory",  # from CUDA
    r"Problem size (is )?too large|Grid too large|Too many (keys for|arcs to store in) hash",
    # A count that has overflowed 32 bits. One that is only a little below zero is a bug.
    r"(size|dim[01]?|elems|rows)_? >= 0 \(-\d{6,} vs",
)


def explain_k2_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that a failed k2 check raises an error with the text of that check.

    A check on a size, which a smaller batch would pass, becomes a `MemoryError`. Any other stays a
    `RuntimeError`.

    k2 throws one message for all its checks, and prints which has failed to C's standard output. To
    read that, a call that has failed is made again, so it must have no side effects. Capturing the
    first call would hide the check whenever k2 aborts the process from a thread of its own.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if _GENERIC_MESSAGE not in str(error):
                raise
        with _capture_stdout() as output:
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                if _GENERIC_MESSAGE not in str(error):
                    raise
                output.seek(0)
                raise _make_error(output.read().decode(errors="replace")) from error
        log.warning("k2 has failed the check that it printed, and passed it on a second try.")
        return result

    return call


def _make_error(printed: str) -> Exception:
    found = _PRINTED_CHECK.search(printed)
    check = " ".join(found[1].split()) if found else "see its standard output"
    kind = MemoryError if re.search("|".join(_SIZE_CHECKS), check) else RuntimeError
    return kind(f"k2 has failed a check: {check}")


@contextmanager
def _capture_stdout() -> Iterator[BinaryIO]:
    """Redirect descriptor 1 to a file, in memory if Python can, so that a full disk is harmless."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("k2"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        original = os.dup(1)
        try:
            os.dup2(file.fileno(), 1)
            yield file
        finally:
            os.dup2(original, 1)
            os.close(original)
