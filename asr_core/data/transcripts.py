"""Reading a corpus's text files, however an editor has saved them."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from asr_core.errors import Refused


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (`file:line`, stripped text) for each line with text, of UTF-8 or marked UTF-16."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Restore the file.") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}:{line} is not valid Unicode. Save the file as UTF-8.") from error
    if "\0" in text:
        raise Refused(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8.")
    # Not `splitlines`, which also breaks at characters that a transcript may hold.
    for number, row in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if row := row.strip().strip("\ufeff\x1a"):
            yield f"{path}:{number}", row
