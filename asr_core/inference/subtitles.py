"""Subtitles: words in cues of a readable size, as SRT or WebVTT."""

import html
import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from asr_core.inference.words import Word, text_of

_LINE_COLUMNS = 42  # a cue has one line or two
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 7.0
_PAUSE_SECONDS = 0.5
_ENDS_A_SENTENCE = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_ENDS_A_CLAUSE = regex.compile(r"\p{Terminal_Punctuation}$")
_SRT_MARKUP = re.compile(r"(?<=<)|(?<=\{)(?=\\)|(?<=--)(?=>)")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def cues(words: list[Word], duration: float) -> list[Cue]:
    """In order, and without overlaps. A short one stays up for a while, if the next allows."""
    gaps = [n for n, (a, b) in enumerate(pairwise(words), 1) if b.start - a.end >= _PAUSE_SECONDS]
    groups = [x for a, b in pairwise([0, *gaps, len(words)]) if a < b for x in _split(words[a:b])]
    limits = [*(group[0].start for group in groups[1:]), duration]
    found: list[Cue] = []
    for group, limit in zip(groups, limits, strict=False):
        start = max(group[0].start, found[-1].end if found else 0)
        end = max(group[-1].end, min(start + _LEAST_SECONDS, limit), start + 0.002)
        found.append(Cue(start, end, _lines(group)))
    return found


def srt(found: list[Cue]) -> str:
    """The format has no escapes, so an invisible joiner keeps a word from being taken for a tag."""
    texts = (_SRT_MARKUP.sub("\N{WORD JOINER}", "\n".join(cue.lines)) for cue in found)
    pairs = enumerate(zip(found, texts, strict=True), 1)
    return "".join(f"{n}\n{_times(cue, ',')}\n{text}\n\n" for n, (cue, text) in pairs)


def vtt(found: list[Cue]) -> str:
    texts = (html.escape("\n".join(cue.lines), quote=False) for cue in found)
    pairs = zip(found, texts, strict=True)
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{text}\n\n" for cue, text in pairs)


def _split(words: list[Word]) -> Iterator[list[Word]]:
    """Until each fits: near the middle, at a gap or a sign of punctuation if there is one."""
    is_brief = words[-1].end - words[0].start <= _MOST_SECONDS
    if len(words) == 1 or (is_brief and max(map(_columns, _lines(words))) <= _LINE_COLUMNS):
        yield words
        return

    def merit(cut: int) -> float:
        last = words[cut - 1]
        signs = sum(bool(x.search(last.text)) for x in (_ENDS_A_SENTENCE, _ENDS_A_CLAUSE))
        return words[cut].start - last.end + 0.25 * signs - 0.3 * abs(cut / len(words) - 0.5)

    edge = max(1, len(words) // 5)
    cut = max(range(edge, len(words) - edge + 1), key=merit)
    yield from _split(words[:cut])
    yield from _split(words[cut:])


def _lines(words: list[Word]) -> list[str]:
    """One, or two that are about equally long."""
    width = _columns(text := text_of(words))
    if len(words) == 1 or width <= _LINE_COLUMNS:
        return [text]
    ends = list(accumulate(_columns(word.text) + word.spaced for word in words))
    cut = min(range(1, len(words)), key=lambda n: abs(2 * ends[n - 1] - width - 1))
    return [text_of(words[:cut]), text_of(words[cut:])]


def _columns(text: str) -> int:
    shown = (each for each in text if unicodedata.category(each) != "Mn")
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in shown)


def _times(cue: Cue, mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(1000 * time), 1000)
        return (
            f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{milliseconds:03}"
        )

    return f"{clock(cue.start)} --> {clock(cue.end)}"
