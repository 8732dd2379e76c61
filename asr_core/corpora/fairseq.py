"""fairseq's manifests: a `.tsv` of a root folder and files, with their words or their letters."""

import re
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path

from asr_core.corpora.entry import Entry
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines, read_lines

# A row has a file and its number of samples. The number is taken from the audio instead, so it
# does not matter how a spreadsheet has restyled it.
_ROW = re.compile(r'("?)([^\t]+)\1 *\t+ *"?\d[\d\s.,Ee+]*"?')


def find_transcripts(path: Path) -> Path:
    """Return the `.wrd` file of the manifest at `path`, or its `.ltr` file if it has only that."""
    words = path.with_suffix(".wrd")
    letters = path.with_suffix(".ltr")
    return letters if letters.is_file() and not words.is_file() else words


def is_fairseq(path: Path) -> bool:
    """Return True if `path` has fairseq's transcripts beside it, or begins as its manifests do."""
    if path.suffix == ".tsv" and find_transcripts(path).is_file():
        return True
    lines = [line for _, line in islice(read_lines(path), 2)]
    return len(lines) == 2 and "\t" not in lines[0] and bool(_ROW.fullmatch(lines[1]))


def read_fairseq(path: Path, needs_text: bool) -> Iterator[Entry]:
    """Yield the entries of the manifest at `path`. Without `needs_text` their texts are empty."""
    rows = read_lines(path)
    where, root = next(rows, (f"{path}:1", ""))
    if not root or _ROW.fullmatch(root):
        raise Refused(f"{where} must be the folder of the audio, as in any fairseq manifest.")
    texts = _read_transcripts(path) if needs_text else repeat("")
    if find_transcripts(path).suffix == ".ltr":
        texts = (letters.replace(" ", "").replace("|", " ") for letters in texts)
    for (where, line), text in zip(rows, texts, strict=False):
        match = _ROW.fullmatch(line)
        if not match:
            raise Refused(f"{where} must hold a file, a tab and a number of samples.")
        yield Entry(where, str(Path(root.strip('"\t'), match[2].strip())), text)


def _read_transcripts(path: Path) -> Iterator[str]:
    """Return a line for each file of the manifest.

    Lines are matched by position, so a blank one is non-speech if the counts agree that way.
    """
    num_files = sum(1 for _ in read_lines(path)) - 1
    transcripts = find_transcripts(path)
    if not transcripts.is_file():
        raise Refused(
            f"{path} is a fairseq manifest, and its transcripts, {transcripts}, are missing."
        )
    num_lines = num_filled = last_filled = 0
    for num_lines, line in numbered_lines(transcripts):
        if line.strip():
            num_filled += 1
            last_filled = num_lines
    if num_filled == num_files:
        return (line for _, line in read_lines(transcripts))
    if last_filled <= num_files <= num_lines:
        return (line for _, line in numbered_lines(transcripts))
    raise Refused(
        f"{transcripts}:{min(num_lines, num_files) + 1}: {path.name} lists {num_files} files, but "
        f"here are {num_lines} lines, {num_filled} of them with words. Give each file one line, a "
        "blank one for non-speech."
    )
