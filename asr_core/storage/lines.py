"""Reading users' text files a line at a time, however an editor has saved them."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from json import detect_encoding
from pathlib import Path
from typing import Any

from xopen import xopen

from asr_core.errors import Ended, Refused

LONGEST_LINE = 1_000_000  # characters: some twenty hours of speech
_STRAY = "\ufeff\x1a"  # marks that joining files leaves, and DOS's end of file
_UNDECODED = re.compile("[\0\ud800]")
codecs.register_error("asr_core.mark", lambda error: ("\ud800", error.end))


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (`file:line`, stripped text) for each line that has text."""
    for number, line in numbered_lines(path):
        if text := line.strip():
            yield f"{path}:{number}", text


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Every line, without its ending."""
    with opened(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            yield number, _checked(line.removesuffix("\n"), path, number)


def numbered_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """For a very long file: many whole lines at a time, with the number of the first."""
    with opened(path) as text:
        number = 1
        while block := text.read(LONGEST_LINE):
            block = (block + text.readline(LONGEST_LINE + 1)).removesuffix("\n")
            is_too_long = len(block) - block.rfind("\n") > LONGEST_LINE
            if is_too_long or any(sign in block for sign in "\0\ud800" + _STRAY):
                lines = enumerate(block.split("\n"), number)
                block = "\n".join(_checked(line, path, n) for n, line in lines)
            yield number, block
            number += block.count("\n") + 1


def read_text(path: Path) -> str:
    """For a format that is not one of lines, and so has no limit on their length."""
    with opened(path) as text:
        content = text.read()
    if flaw := _UNDECODED.search(content):
        _checked(flaw[0], path, content.count("\n", 0, flaw.start()) + 1)
    return content.strip(_STRAY)


@contextmanager
def opened(path: Path) -> Iterator[io.TextIOWrapper]:
    """UTF-8, UTF-16 or UTF-32 text, which may be compressed with gzip, bzip2, xz or zstd."""
    try:
        # Without a name to go by, xopen looks at the contents.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
            file: Any = xopen(nameless, "rb", threads=0)
            with io.TextIOWrapper(file, detect_encoding(file.peek(4)[:4]), "asr_core.mark") as text:
                yield text
    except (Ended, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise Refused(f"Cannot read {path}: {cause}. Check the path, or restore it.") from error


def _checked(line: str, path: Path, number: int) -> str:
    if _UNDECODED.search(line):
        problem = "holds NUL bytes, so it is not text" if "\0" in line else "is not valid Unicode"
        raise Refused(f"{path}:{number} {problem}. Save the file as UTF-8.")
    if len(line) > LONGEST_LINE:
        raise Refused(
            f"{path}:{number} is longer than the limit of {LONGEST_LINE:,} characters. Put each "
            "entry on a line of its own."
        )
    return line.strip(_STRAY)
