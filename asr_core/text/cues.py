"""The text of a subtitle file, without its times and tags."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pysubs2
import webvtt

from asr_core.errors import Refused
from asr_core.text import markers

_TIME = r"(?:\d+:)?\d+:\d+[.,]\d+"
_TIMING = re.compile(rf"\s*{_TIME}\s*-+>\s*{_TIME}(?:\s+\w+:\S+)*\s*")
_LIKE_A_TIMING = re.compile(r"\s*(?:\d+:\S*\s*->|\S+\s*-->)")
_VOICE = re.compile(r"<v(?:\.[^\s>]+)?\s+([^>]+)>")
_TAG = re.compile(r"</?(?:[a-zA-Z][^<>]*|[\d:.]+)>")
_RUBY = re.compile(r"<rt>.*?(?:</rt>|(?=</ruby>))")
_WORD_TIME = re.compile(rf"<{_TIME}>")
_ANOTHER_SPEAKER = re.compile(r"\n(?=\s*(?:[-\u2010-\u2015]\s*\D|>>|[A-Z][A-Z\d .'-]*:\s))")


class Cue(NamedTuple):
    """What one speaker says in a cue."""

    text: str
    speaker: str | None = None  # where the format has a field for that


def read_cues(lines: list[str], path: Path) -> list[Cue] | None:
    """Read SRT, WebVTT or ASS, whatever the file is called. Return None for any other text."""
    content = "\n".join(lines).strip()
    timings = sum(bool(_LIKE_A_TIMING.match(line)) for line in lines)
    try:
        if content.startswith("WEBVTT"):
            cues = list(_of_webvtt(content, timings))
        elif content.startswith("[Script Info]"):
            cues = list(_of_events(pysubs2.SSAFile.from_string(content)))
        elif any(map(_TIMING.fullmatch, lines)):
            cues = list(_of_srt(content, timings))
        else:
            return None
    except Exception as error:  # each parser has errors of its own
        raise Refused(f"{path} looks like subtitles, but cannot be read: {error}") from error
    return [
        Cue(" ".join(turn.split()), cue.speaker)
        for cue in cues
        for turn in _ANOTHER_SPEAKER.split(cue.text)
        if turn.strip()
    ]


def _require_all(parsed: int, timings: int) -> None:
    """The parsers pass over what they do not understand, or take it for text."""
    if parsed != timings:
        raise ValueError(
            f"{parsed} cues were understood, and it has {timings}. Check their times, and that a "
            "blank line comes before each."
        )


def _of_srt(content: str, timings: int) -> Iterator[Cue]:
    # The parser drops a number at the end of a cue, taking it for that of the next one.
    events = pysubs2.SSAFile.from_string(f"{content}\n\n0", "srt")
    _require_all(len(events), timings)
    return _of_events(events)


def _of_events(events: pysubs2.SSAFile) -> Iterator[Cue]:
    for event in sorted(events, key=lambda event: event.start):
        if event.is_text:
            # Our own SRT has a joiner in a word such as <unk>, so that it is no tag.
            text = event.plaintext.replace("\N{WORD JOINER}", "")
            yield Cue(markers.without_html(text), event.name or None)


def _of_webvtt(content: str, timings: int) -> Iterator[Cue]:
    # Automatic captions time each word, and repeat a line while it scrolls up.
    is_rolling = _WORD_TIME.search(content) is not None
    if is_rolling:
        content = re.sub(r"\n +(?=\n)", "\n&nbsp;", content)  # which does not end a cue
    captions = webvtt.from_string(content).captions
    _require_all(len(captions), timings)
    shown = ""
    for caption in captions:
        lines = [line for line in caption.lines if _without_tags(line)]
        is_repeated = is_rolling and bool(lines) and _without_tags(lines[0]) == shown
        shown = _without_tags(lines[-1]) if lines else shown
        unnamed, *voices = _VOICE.split("\n".join(lines[1:] if is_repeated else lines))
        yield Cue(_without_tags(unnamed))
        for speaker, text in zip(voices[::2], voices[1::2], strict=True):
            yield Cue(_without_tags(text), html.unescape(speaker).strip())


def _without_tags(text: str) -> str:
    return html.unescape(_TAG.sub("", _RUBY.sub("", text))).strip()
