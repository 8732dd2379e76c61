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
    """The text of one speaker in a cue."""

    text: str
    speaker: str | None = None  # Only some formats have a field for this.


def read_cues(lines: list[str], path: Path) -> list[Cue] | None:
    """Parse `lines` as SRT, WebVTT or ASS, or return None for any other text.

    The content decides the format. `path` only names the file in a refusal.
    """
    content = "\n".join(lines).strip()
    num_timings = sum(bool(_LIKE_A_TIMING.match(line)) for line in lines)
    try:
        if content.startswith("WEBVTT"):
            cues = list(_read_webvtt(content, num_timings))
        elif content.startswith("[Script Info]"):
            cues = list(_read_events(pysubs2.SSAFile.from_string(content)))
        elif any(map(_TIMING.fullmatch, lines)):
            cues = list(_read_srt(content, num_timings))
        else:
            return None
    except Exception as error:  # Each parser has errors of its own.
        raise Refused(f"{path} looks like subtitles, but cannot be read: {error}") from error
    return [
        Cue(" ".join(turn.split()), cue.speaker)
        for cue in cues
        for turn in _ANOTHER_SPEAKER.split(cue.text)
        if turn.strip()
    ]


def _require_all_cues(num_parsed: int, num_timings: int) -> None:
    """Check the count, since the parsers skip what they do not understand, or take it for text."""
    if num_parsed != num_timings:
        raise ValueError(
            f"{num_parsed} cues were understood, and it has {num_timings}. Check their times, and "
            "that a blank line comes before each."
        )


def _read_srt(content: str, num_timings: int) -> Iterator[Cue]:
    # The parser drops a number at the end of a cue, taking it for that of the next one.
    events = pysubs2.SSAFile.from_string(f"{content}\n\n0", "srt")
    _require_all_cues(len(events), num_timings)
    return _read_events(events)


def _read_events(events: pysubs2.SSAFile) -> Iterator[Cue]:
    for event in sorted(events, key=lambda event: event.start):
        if event.is_text:
            # The SRT of `asr transcribe` has a joiner in words like <unk>, so they are no tags.
            text = event.plaintext.replace("\N{WORD JOINER}", "")
            yield Cue(markers.strip_html(text), event.name or None)


def _read_webvtt(content: str, num_timings: int) -> Iterator[Cue]:
    # Automatic captions time each word, and repeat a line while it scrolls up.
    is_rolling = _WORD_TIME.search(content) is not None
    if is_rolling:
        content = re.sub(r"\n +(?=\n)", "\n&nbsp;", content)  # Such a line ends no cue.
    captions = webvtt.from_string(content).captions
    _require_all_cues(len(captions), num_timings)
    shown = ""
    for caption in captions:
        lines = [line for line in caption.lines if _strip_tags(line)]
        is_repeated = is_rolling and bool(lines) and _strip_tags(lines[0]) == shown
        if lines:
            shown = _strip_tags(lines[-1])
        unnamed, *voices = _VOICE.split("\n".join(lines[1:] if is_repeated else lines))
        yield Cue(_strip_tags(unnamed))
        for speaker, text in zip(voices[::2], voices[1::2], strict=True):
            yield Cue(_strip_tags(text), html.unescape(speaker).strip())


def _strip_tags(text: str) -> str:
    return html.unescape(_TAG.sub("", _RUBY.sub("", text))).strip()
