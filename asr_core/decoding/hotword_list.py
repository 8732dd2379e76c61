"""A reader for lists of hotwords, as people, spreadsheets and sherpa-onnx's users write them."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from asr_core.corpora.cells import split_cells
from asr_core.errors import Refused
from asr_core.storage.lines import numbered_lines
from asr_core.tokenizer import WORD_START

log = logging.getLogger(__name__)
MAX_PHRASES = 100_000
MAX_PHRASE_LENGTH = 200  # characters
MAX_SCORE = 10.0

_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_QUOTED = r""""(?:[^"]|"")*"|\u201c[^\u201c\u201d]*\u201d"""
# The comma of 1,000 and the slash of AC/DC separate nothing, and the # of C# begins no comment.
_SEPARATOR = r"[;|\t\uff0c\uff1b\u3001\u060c\u061b\u2028]|(?<!\d),|,(?!\d)|(?<=\s)/(?=\s)"
_COMMENT = r"(?<![^\s,;])(?:#|//).*"
_TOKEN = re.compile(rf"{_QUOTED}|(?P<comment>{_COMMENT})|(?P<separator>{_SEPARATOR})")
_IN_QUOTES = re.compile(r"[\"'\u201c\u2018](.*)[\"'\u201d\u2019]")
# The colon of 10:30 begins no score.
_SCORED = re.compile(rf"(.*?)(?:(?<!\d)[:\uff1a]\s*({_NUMBER.pattern})|(?:^|\s):(\S.*))")
_BULLET = re.compile(r"^(?:[-*\u2022]|\d{1,6}[.)])\s+")
_JSON_BRACKETS = re.compile(r"^[\[{](?=\s*(?:[\"']|$))|(?:^|(?<=[\"'\d]))[\]}]$")
_DECORATION = re.compile(r"sep=.|```.*")  # Excel's first line, and Markdown's fence
_PHRASE_COLUMN = re.compile(r"(?i)(?:hot ?word|key ?word|phrase)s?")
_SCORE_COLUMN = re.compile(r"(?i)(?:score|weight|boost)s?")
_MAX_TITLE_LINES = 10
_Lines = Iterator[tuple[str, str]]  # each with its place


class Phrase(NamedTuple):
    """A hotword as its list gives it, before normalisation."""

    text: str
    score: float | None = None  # the bonus for each of its tokens, if the list gives one


def read_hotwords(source: str | Path | Iterable[str]) -> list[Phrase]:
    """Return the different phrases of `source`, a file or the lines themselves, in their order."""
    if isinstance(source, str | Path):
        numbered = numbered_lines(Path(source).expanduser())
        lines: _Lines = ((f"{source}:{number}", line) for number, line in numbered)
    else:
        lines = _number_lines(source)
    phrases: dict[Phrase, None] = {}
    for place, cell in _read_cells(lines):
        phrases[_parse(cell, place)] = None
        if len(phrases) > MAX_PHRASES:
            raise Refused(
                f"{place} takes the hotwords past the limit of {MAX_PHRASES:,}. Keep those that "
                "the model misses; a whole vocabulary belongs in a lexicon or a language model."
            )
    if not phrases and isinstance(source, str | Path):
        log.warning(f"{source} holds no hotwords.")
    return list(phrases)


def _number_lines(entries: Iterable[str]) -> _Lines:
    for index, entry in enumerate(entries):
        if not isinstance(entry, str):
            raise Refused(f"hotwords[{index}] is {entry!r}. Give text, such as 'New York :2'.")
        for line in entry.splitlines():
            yield f"hotwords[{index}]", line


def _read_cells(lines: _Lines) -> _Lines:
    """Yield each phrase with its score, from a table if there is a header, or else from a list."""
    lines = ((place, line) for place, line in lines if not _DECORATION.fullmatch(line))
    rows = ((place, line) for place, line in lines if _split(line))
    start = list(islice(rows, _MAX_TITLE_LINES))
    for index, (_, line) in enumerate(start):
        names = [_unquote(cell) for cell in _split(line)]
        has_scores = any(map(_SCORE_COLUMN.fullmatch, names))
        if any(map(_PHRASE_COLUMN.fullmatch, names)) and (has_scores or index == 0):
            if len(names) == 1:
                del start[0]
                break
            yield from _read_table_cells(line, chain(start[index + 1 :], rows))
            return
    for place, line in chain(start, lines):
        cells = _split(line)
        second = _unquote(cells[1]).removeprefix(":") if len(cells) == 2 else ""
        if _NUMBER.fullmatch(second):  # These are two columns without a header.
            cells = [f"{cells[0]} :{second}"]
        for cell in cells:
            yield place, cell


def _read_table_cells(header: str, rows: _Lines) -> _Lines:
    delimiter = max(",;\t|", key=header.count)

    def split(line: str) -> list[str]:
        return [" ".join(cell.value.split()) for cell in split_cells(line, delimiter)]

    names = split(header)
    for place, line in rows:
        cells = split(line)
        if any(cells[len(names) :]):
            raise Refused(f"{place} has more cells than its header. Put its phrase in quotes.")
        columns = list(zip(names, cells, strict=False))
        phrase = next((cell for name, cell in columns if _PHRASE_COLUMN.fullmatch(name)), "")
        score = next((cell for name, cell in columns if _SCORE_COLUMN.fullmatch(name)), "")
        if score:
            yield place, f"{phrase} :{score}"
        elif phrase:
            yield place, phrase


def _split(line: str) -> list[str]:
    """Return what stands between a line's separators, up to its comment."""
    line = _JSON_BRACKETS.sub("", _BULLET.sub("", line.strip()))
    cells = []
    start = 0
    end = len(line)
    for token in _TOKEN.finditer(line):
        if token["comment"]:
            end = token.start()
        elif token["separator"]:
            cells.append(line[start : token.start()])
            start = token.end()
    cells.append(line[start:end])
    return [" ".join(cell.split()) for cell in cells if any(map(str.isalnum, cell))]


def _parse(cell: str, place: str) -> Phrase:
    if len(cell) > MAX_PHRASE_LENGTH:
        raise Refused(
            f"{place} has a hotword of {len(cell):,} characters ({cell[:30]!r}...), and the limit "
            f"is {MAX_PHRASE_LENGTH}. Put each phrase on its own line, or commas between them."
        )
    text = _unquote(cell)
    score = None
    if scored := _SCORED.fullmatch(text):
        text = _unquote(scored[1].strip())
        written = unicodedata.normalize("NFKC", scored[2] or scored[3])
        if _NUMBER.fullmatch(written):
            score = float(written.replace(",", "."))
        if not text or score is None or not 0 <= score <= MAX_SCORE:
            raise Refused(
                f"{place} has {cell!r}. A score is a number from 0 to {MAX_SCORE:g} at the end of "
                "its phrase, as in `NEW YORK :2.5`."
            )
    if WORD_START in text:  # sherpa-onnx also takes a phrase as its word pieces.
        text = text.replace(" ", "").replace(WORD_START, " ").strip()
    return Phrase(text, score)


def _unquote(cell: str) -> str:
    quoted = _IN_QUOTES.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
