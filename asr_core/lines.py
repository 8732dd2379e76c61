"""Reading users' text files a line at a time, however an editor has saved them."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from asr_core.errors import Refused

LONGEST_LINE = 1_000_000  # characters: some twenty hours of speech
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\0\ud800]")
codecs.register_error("asr_core.mark", lambda error: ("\ud800", error.end))


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (`file:line`, stripped text) for each line that has text."""
    for number, line in numbered_lines(path):
        if text := line.strip():
            yield f"{path}:{number}", text


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Every line, without its ending, of UTF-8, UTF-16 or UTF-32 text that may be gzipped."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            text = io.TextIOWrapper(file, _encoding(file.peek(4)[:4]), "asr_core.mark")
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                yield number, _checked(line.removesuffix("\n"), path, number)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise Refused(f"Cannot read {path}: {cause}. Check the path, or restore it.") from error


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero halves of its first two characters.
    unmarked = {(True, False, True, False): "utf-16-le", (False, True, False, True): "utf-16-be"}
    return unmarked.get(tuple(map(bool, start)), "utf-8")  # type: ignore[arg-type]


def _checked(line: str, path: Path, number: int) -> str:
    if _UNDECODED.search(line):
        problem = "holds NUL bytes, so it is not text" if "\0" in line else "is not valid Unicode"
        raise Refused(f"{path}:{number} {problem}. Save the file as UTF-8.")
    if len(line) > LONGEST_LINE:
        raise Refused(
            f"{path}:{number} is longer than the limit of {LONGEST_LINE:,} characters. Put each "
            "entry on a line of its own."
        )
    return line.strip("\ufeff\x1a")  # marks that joining files leaves, and DOS's end of file
