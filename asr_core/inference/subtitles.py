"""Subtitles: words in cues of a readable size, as SRT or WebVTT."""

import html
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex
from icu4py.breakers import LineBreaker
from wcwidth import width

from asr_core.inference.words import Word, text_of

_LINE_COLUMNS = 42  # a cue has one line or two
_LEAST_SECONDS = 1.0
_MOST_SECONDS = 7.0
_PAUSE_SECONDS = 0.5
_LINE_BREAK_RULES = "und@lb=strict"  # the strict rules begin no line with a small kana
_ENDS_A_SENTENCE = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_ENDS_A_CLAUSE = regex.compile(r"\p{Terminal_Punctuation}$")
_SRT_MARKUP = re.compile(r"(?<=<)|(?<=\{)(?=\\)|(?<=--)(?=>)")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def cues(words: list[Word], duration: float) -> list[Cue]:
    """Return cues in order, without overlaps. A short one stays up longer, if the next allows."""
    units = _unbreakable(words)
    gaps = [n for n, (a, b) in enumerate(pairwise(units), 1) if b.start - a.end >= _PAUSE_SECONDS]
    groups = [x for a, b in pairwise([0, *gaps, len(units)]) if a < b for x in _split(units[a:b])]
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


def _unbreakable(words: list[Word]) -> list[Word]:
    """Join the words between which Unicode's line breaking (UAX #14) allows no break.

    Thai and the like are timed by characters, and ICU's dictionaries put those together as words.
    """
    texts = [f" {word.text}" if word.spaced else word.text for word in words]
    # The breaker's own offsets count UTF-16 units, so the pieces are measured instead.
    breaks = set(accumulate(map(len, LineBreaker("".join(texts), _LINE_BREAK_RULES))))
    runs: list[list[Word]] = []
    for word, end in zip(words, accumulate(map(len, texts)), strict=True):
        if not runs or end - len(word.text) in breaks:
            runs.append([])
        runs[-1].append(word)
    return [unit for run in runs for unit in _joined(run)]


def _joined(run: list[Word]) -> list[Word]:
    """Return the run as one word. One that no line or cue can hold has to break, and is kept."""
    text = text_of(run)
    timed = run
    if run[-1].end - run[0].start > _MOST_SECONDS:
        # A model may give a full stop only at the end of a long pause.
        timed = [word for word in run if any(map(str.isalnum, word.text))] or run
    if width(text) > _LINE_COLUMNS or timed[-1].end - timed[0].start > _MOST_SECONDS:
        return run
    return [run[0]._replace(text=text, start=timed[0].start, end=timed[-1].end)]


def _split(words: list[Word]) -> Iterator[list[Word]]:
    """Until each fits: near the middle, at a gap or a sign of punctuation if there is one."""
    is_brief = words[-1].end - words[0].start <= _MOST_SECONDS
    if len(words) == 1 or (is_brief and max(map(width, _lines(words))) <= _LINE_COLUMNS):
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
    text = text_of(words)
    columns = width(text)
    if len(words) == 1 or columns <= _LINE_COLUMNS:
        return [text]
    ends = list(accumulate(width(word.text) + word.spaced for word in words))
    cut = min(range(1, len(words)), key=lambda n: abs(2 * ends[n - 1] - columns - 1))
    return [text_of(words[:cut]), text_of(words[cut:])]


def _times(cue: Cue, mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(1000 * time), 1000)
        return (
            f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{milliseconds:03}"
        )

    return f"{clock(cue.start)} --> {clock(cue.end)}"
