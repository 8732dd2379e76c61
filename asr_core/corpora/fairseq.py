"""fairseq's manifests: a `.tsv` of a root folder and files, with their words or their letters."""

import re
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines, read_lines

# A file and its samples. Those are taken from the audio, so a spreadsheet may have restyled them.
_ROW = re.compile(r'("?)([^\t]+)\1 *\t+ *"?\d[\d\s.,Ee+]*"?')


def transcripts_of(path: Path) -> Path:
    words, letters = path.with_suffix(".wrd"), path.with_suffix(".ltr")
    return letters if letters.is_file() and not words.is_file() else words


def is_fairseq(path: Path) -> bool:
    if path.suffix == ".tsv" and transcripts_of(path).is_file():
        return True
    lines = [line for _, line in islice(read_lines(path), 2)]
    return len(lines) == 2 and "\t" not in lines[0] and bool(_ROW.fullmatch(lines[1]))


def read_fairseq(path: Path, needs_text: bool) -> Iterator[Entry]:
    rows = read_lines(path)
    where, root = next(rows, (f"{path}:1", ""))
    if not root or _ROW.fullmatch(root):
        raise Refused(f"{where} must be the folder of the audio, as in any fairseq manifest.")
    texts = _transcripts(path, sum(1 for _ in read_lines(path)) - 1) if needs_text else repeat("")
    if transcripts_of(path).suffix == ".ltr":
        texts = (letters.replace(" ", "").replace("|", " ") for letters in texts)
    for (where, line), text in zip(rows, texts, strict=False):
        if not (match := _ROW.fullmatch(line)):
            raise Refused(f"{where} must hold a file, a tab and a number of samples.")
        yield Entry(where, str(Path(root.strip('"\t'), match[2].strip())), text)


def _transcripts(path: Path, count: int) -> Iterator[str]:
    """Lines are matched by position. So a blank one is non-speech if the numbers agree that way."""
    words = transcripts_of(path)
    if not words.is_file():
        raise Refused(f"{path} is a fairseq manifest, and its transcripts, {words}, are missing.")
    lines = filled = last_filled = 0
    for lines, line in numbered_lines(words):
        if line.strip():
            filled, last_filled = filled + 1, lines
    if filled == count:
        return (line for _, line in read_lines(words))
    if last_filled <= count <= lines:
        return (line for _, line in numbered_lines(words))
    raise Refused(
        f"{words}:{min(lines, count) + 1}: {path.name} lists {count} files, but here are {lines} "
        f"lines, {filled} of them with words. Give each file one line, a blank one for non-speech."
    )
