"""Reading users' text files a line at a time, however an editor has saved them."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from json import detect_encoding
from pathlib import Path
from typing import Any, NoReturn

from xopen import xopen

from asr_core.errors import Ended, Refused
from asr_core.storage.file_kinds import SIGNATURE_BYTES, describe_binary

MAX_LINE_LENGTH = 1_000_000  # characters, which is some twenty hours of speech
# Concatenating files leaves byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
_STRAY_MARKS = "\ufeff\x1a"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and the escapes of bytes that do not decode


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield `file:line` and the stripped text of each line that has any.

    Args:
        path: A text file in UTF-8, UTF-16 or UTF-32, which may be compressed with gzip, bzip2, xz
            or zstd. Any other file is refused.
    """
    for number, line in numbered_lines(path):
        text = line.strip()
        if text:
            yield f"{path}:{number}", text


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the text of every line of `path`, without its line ending."""
    with open_text(path) as file:
        number = 1
        while line := file.readline(MAX_LINE_LENGTH + 1):
            yield number, _clean_line(line.removesuffix("\n"), path, number)
            number += 1


def numbered_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Yield many complete lines of `path` at a time, with the number of the first.

    For a very long file this is quicker than `numbered_lines`.
    """
    with open_text(path) as file:
        number = 1
        while block := file.read(MAX_LINE_LENGTH):
            block = (block + file.readline(MAX_LINE_LENGTH + 1)).removesuffix("\n")
            if not _is_clean(block):
                lines = enumerate(block.split("\n"), number)
                block = "\n".join(_clean_line(line, path, n) for n, line in lines)
            yield number, block
            number += block.count("\n") + 1


def read_text(path: Path) -> str:
    """Return all the text of `path`, for a format such as JSON whose lines may have any length."""
    with open_text(path) as file:
        text = file.read()
    if match := _NOT_TEXT.search(text):
        _refuse_non_text(match[0], path, text.count("\n", 0, match.start()) + 1)
    return text.strip(_STRAY_MARKS)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open `path` as UTF-8, UTF-16 or UTF-32 text, perhaps compressed with gzip, bzip2, xz or zstd.

    Bytes that do not decode come as surrogate escapes, so that the caller can name their line.
    """
    try:
        # Without a name to go by, xopen looks at the contents.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
            binary: Any = xopen(nameless, "rb", threads=0)
            start = binary.peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
            kind = describe_binary(start)
            if kind:
                raise Refused(f"{path} seems to be {kind}.")
            with io.TextIOWrapper(binary, detect_encoding(start[:4]), "surrogateescape") as file:
                yield file
    except (Ended, MemoryError):
        raise
    except UnicodeDecodeError as error:  # Damaged UTF-16 and UTF-32 cannot be escaped.
        raise Refused(f"{path} is not valid Unicode. Save the file as UTF-8.") from error
    except Exception as error:  # Each decompressor has errors of its own.
        cause = getattr(error, "strerror", None) or error
        raise Refused(f"Cannot read {path}: {cause}. Check the path, or restore it.") from error


def _is_clean(block: str) -> bool:
    """Return whether `_clean_line` would pass each line of `block` unchanged, without a loop."""
    try:
        block.encode()
    except UnicodeEncodeError:
        return False
    is_too_long = len(block) - block.rfind("\n") > MAX_LINE_LENGTH
    return not is_too_long and not any(mark in block for mark in "\0" + _STRAY_MARKS)


def _clean_line(line: str, path: Path, number: int) -> str:
    """Return `line` without stray marks, or refuse it if it is too long or is not text."""
    if _NOT_TEXT.search(line):
        _refuse_non_text(line, path, number)
    if len(line) > MAX_LINE_LENGTH:
        raise Refused(
            f"{path}:{number} is longer than the limit of {MAX_LINE_LENGTH:,} characters. Put each "
            "entry on a line of its own."
        )
    return line.strip(_STRAY_MARKS)


def _refuse_non_text(line: str, path: Path, number: int) -> NoReturn:
    problem = "holds NUL bytes, so it is not text" if "\0" in line else "is not valid Unicode"
    raise Refused(f"{path}:{number} {problem}. Save the file as UTF-8.")
