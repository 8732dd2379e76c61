"""Subtitles: words in cues of a readable size, as SRT or WebVTT."""

import html
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex
from icu4py.breakers import LineBreaker
from wcwidth import width

from asr_core.inference.words import Word, join_words

_LINE_COLUMNS = 42  # A cue has one line or two.
_MIN_CUE_SECONDS = 1.0
_MAX_CUE_SECONDS = 7.0
_PAUSE_SECONDS = 0.5
_LINE_BREAK_RULES = "und@lb=strict"  # The strict rules begin no line with a small kana.
_ENDS_A_SENTENCE = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_ENDS_A_CLAUSE = regex.compile(r"\p{Terminal_Punctuation}$")
_SRT_MARKUP = re.compile(r"(?<=<)|(?<=\{)(?=\\)|(?<=--)(?=>)")


class Cue(NamedTuple):
    """A subtitle, with its times in seconds."""

    start: float
    end: float
    lines: list[str]


def make_cues(words: list[Word], duration: float) -> list[Cue]:
    """Group the `words` of a recording of `duration` seconds into cues that do not overlap.

    A short cue stays up longer, if the next one allows it.
    """
    units = _join_unbreakable(words)
    pauses = [
        index
        for index, (before, after) in enumerate(pairwise(units), 1)
        if after.start - before.end >= _PAUSE_SECONDS
    ]
    groups: list[list[Word]] = []
    for first, last in pairwise([0, *pauses, len(units)]):
        if first < last:
            groups += _split(units[first:last])
    limits = [*(group[0].start for group in groups[1:]), duration]
    cues: list[Cue] = []
    for group, limit in zip(groups, limits, strict=False):
        start = max(group[0].start, cues[-1].end if cues else 0)
        end = max(group[-1].end, min(start + _MIN_CUE_SECONDS, limit), start + 0.002)
        cues.append(Cue(start, end, _wrap_lines(group)))
    return cues


def format_srt(cues: list[Cue]) -> str:
    """Return `cues` as the contents of an SRT file."""
    blocks = []
    for number, cue in enumerate(cues, 1):
        # SRT has no escapes, so an invisible joiner keeps a word from being taken for a tag.
        text = _SRT_MARKUP.sub("\N{WORD JOINER}", "\n".join(cue.lines))
        blocks.append(f"{number}\n{_format_times(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def format_vtt(cues: list[Cue]) -> str:
    """Return `cues` as the contents of a WebVTT file."""
    blocks = ["WEBVTT\n\n"]
    for cue in cues:
        text = html.escape("\n".join(cue.lines), quote=False)
        blocks.append(f"{_format_times(cue, '.')}\n{text}\n\n")
    return "".join(blocks)


def _join_unbreakable(words: list[Word]) -> list[Word]:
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
    return [unit for run in runs for unit in _join_run(run)]


def _join_run(run: list[Word]) -> list[Word]:
    """Return the run as one word, or unchanged if it is too long for a line or a cue."""
    text = join_words(run)
    timed = run
    if run[-1].end - run[0].start > _MAX_CUE_SECONDS:
        # A model may give a full stop only at the end of a long pause.
        timed = [word for word in run if any(map(str.isalnum, word.text))] or run
    if width(text) > _LINE_COLUMNS or timed[-1].end - timed[0].start > _MAX_CUE_SECONDS:
        return run
    return [run[0]._replace(text=text, start=timed[0].start, end=timed[-1].end)]


def _split(words: list[Word]) -> Iterator[list[Word]]:
    """Split the words until each group fits a cue: near the middle, at a gap or punctuation."""
    is_brief = words[-1].end - words[0].start <= _MAX_CUE_SECONDS
    if len(words) == 1 or (is_brief and max(map(width, _wrap_lines(words))) <= _LINE_COLUMNS):
        yield words
        return

    def score_cut(cut: int) -> float:
        last = words[cut - 1]
        signs = sum(bool(x.search(last.text)) for x in (_ENDS_A_SENTENCE, _ENDS_A_CLAUSE))
        return words[cut].start - last.end + 0.25 * signs - 0.3 * abs(cut / len(words) - 0.5)

    edge = max(1, len(words) // 5)
    cut = max(range(edge, len(words) - edge + 1), key=score_cut)
    yield from _split(words[:cut])
    yield from _split(words[cut:])


def _wrap_lines(words: list[Word]) -> list[str]:
    """Return the words as one line, or as two of about equal width."""
    text = join_words(words)
    columns = width(text)
    if len(words) == 1 or columns <= _LINE_COLUMNS:
        return [text]
    ends = list(accumulate(width(word.text) + (1 if word.spaced else 0) for word in words))
    cut = min(range(1, len(words)), key=lambda n: abs(2 * ends[n - 1] - columns - 1))
    return [join_words(words[:cut]), join_words(words[cut:])]


def _format_times(cue: Cue, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(1000 * time), 1000)
        minutes, seconds = divmod(seconds, 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
