"""The text of a subtitle file, without its times and tags."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pysubs2
import webvtt

from asr_core.errors import Refused

_TIME = r"(?:\d+:)?\d+:\d+[.,]\d+"
_TIMING = re.compile(rf"\s*{_TIME}\s*-+>\s*{_TIME}(?:\s+\w+:\S+)*\s*")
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
    timings = sum(bool(_TIMING.fullmatch(line)) for line in lines)
    try:
        if content.startswith("WEBVTT"):
            cues = list(_of_webvtt(content, timings))
        elif timings or content.startswith("[Script Info]"):
            cues = list(_of_pysubs2(content, "srt" if timings else "ass"))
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


def _of_pysubs2(content: str, kind: str) -> Iterator[Cue]:
    # The parser drops a number at the end of a cue, taking it for that of the next one.
    subtitles = pysubs2.SSAFile.from_string(content + ("\n\n0" if kind == "srt" else ""), kind)
    for event in sorted(subtitles, key=lambda event: event.start):
        if event.is_text:
            yield Cue(html.unescape(event.plaintext), event.name or None)


def _of_webvtt(content: str, timings: int) -> Iterator[Cue]:
    # Automatic captions time each word, and repeat a line while it scrolls up.
    is_rolling = _WORD_TIME.search(content) is not None
    if is_rolling:
        content = re.sub(r"\n +(?=\n)", "\n&nbsp;", content)  # which does not end a cue
    captions = webvtt.from_string(content).captions
    if len(captions) < timings:
        raise ValueError(
            f"only {len(captions)} of its {timings} cues are valid WebVTT. Put a blank line before "
            "each, and a full stop before the milliseconds."
        )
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
