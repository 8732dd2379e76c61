"""The words of an SRT or a WebVTT file, as the transcript of one recording."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from asr_core.errors import Refused
from asr_core.scoring.item import Item
from asr_core.scoring.wording import from_text
from asr_core.storage.lines import numbered_lines, read_lines
from asr_core.text.cues import read_cues

_TIMES = re.compile(r"[\d:.,]+\s*-->\s*[\d:.,]+")


def is_subtitle_file(path: Path) -> bool:
    """Return whether `path` is SRT or WebVTT, by its suffix or by its first lines."""
    if path.suffix.lower() in (".srt", ".vtt"):
        return True
    opening = [line for _, line in islice(read_lines(path), 2)]
    return any(line.startswith("WEBVTT") or _TIMES.match(line) for line in opening)


def read_subtitles(path: Path) -> Iterator[Item]:
    """Yield all the words of `path` as one transcript, whose id is the file's name."""
    lines = [line for _, line in numbered_lines(path)]
    cues = read_cues(lines, path)
    if cues is None and any(map(str.strip, lines)):
        raise Refused(f"{path} is not SRT or WebVTT, or has a cue whose times cannot be read.")
    yield Item(path.stem, from_text(" ".join(cue.text for cue in cues or ())), str(path))
