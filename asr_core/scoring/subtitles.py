"""The words of an SRT or a WebVTT file, as the transcript of one recording."""

import html
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pysubs2

from asr_core.errors import Refused
from asr_core.lines import read_lines, read_text
from asr_core.scoring.item import Item
from asr_core.scoring.wording import plain

_TIMES = re.compile(r"[\d:.,]+\s*-->\s*[\d:.,]+")


def are_subtitles(path: Path) -> bool:
    if path.suffix.lower() in (".srt", ".vtt"):
        return True
    opening = [line for _, line in islice(read_lines(path), 2)]
    return any(line.startswith("WEBVTT") or _TIMES.match(line) for line in opening)


def read_subtitles(path: Path) -> Iterator[Item]:
    """The file's name is the id."""
    content = read_text(path).strip()
    is_vtt = content.startswith("WEBVTT")
    cues = pysubs2.SSAFile.from_string(content, format_="vtt" if is_vtt else "srt")
    if len(cues) != content.count("-->") or (content and not cues and not is_vtt):
        raise Refused(f"{path} is not SRT or WebVTT, or has a cue whose times cannot be read.")
    text = " ".join(html.unescape(cue.plaintext) for cue in cues)
    yield Item(path.stem, plain(text), str(path))
