"""The words of an SRT or a WebVTT file, as the transcript of one recording."""

import html
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pysubs2
import webvtt

from asr_core.errors import Refused
from asr_core.lines import read_lines, read_text
from asr_core.scoring.item import Item
from asr_core.scoring.wording import plain

_TIMES = re.compile(r"[\d:.,]+\s*-->\s*[\d:.,]+")
_WORD_TIME = re.compile(r"<[\d:]+\.\d+>")


def are_subtitles(path: Path) -> bool:
    if path.suffix.lower() in (".srt", ".vtt"):
        return True
    opening = [line for _, line in islice(read_lines(path), 2)]
    return any(line.startswith("WEBVTT") or _TIMES.match(line) for line in opening)


def read_subtitles(path: Path) -> Iterator[Item]:
    """Yield all the words as one transcript, whose id is the file's name."""
    content = read_text(path).strip()
    if _WORD_TIME.search(content):
        raise Refused(
            f"{path} times each word, as automatic captions do, which repeat their lines while "
            "they scroll. Give a transcript that has each word once."
        )
    is_vtt = content.startswith("WEBVTT")
    texts = _webvtt_texts(content) if is_vtt else _srt_texts(content)
    if len(texts) != content.count("-->") or (content and not texts and not is_vtt):
        raise Refused(f"{path} is not SRT or WebVTT, or has a cue whose times cannot be read.")
    yield Item(path.stem, plain(" ".join(texts)), str(path))


def _srt_texts(content: str) -> list[str]:
    # The parser takes a number on a cue's last line for that of the next cue, so it is given one.
    cues = pysubs2.SSAFile.from_string(f"{content}\n\n0", format_="srt")
    # `asr transcribe` puts a joiner into a word such as <unk>, so that it is no tag.
    return [cue.plaintext.replace("\N{WORD JOINER}", "") for cue in cues]


def _webvtt_texts(content: str) -> list[str]:
    try:
        return [html.unescape(cue.text) for cue in webvtt.from_string(content).captions]
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError):
        return []
