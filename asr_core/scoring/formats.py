"""Files of transcripts: Kaldi's `text`, and sclite's trn, stm and ctm."""

import re
import sqlite3
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from asr_core.errors import Refused
from asr_core.keyed_lines import Row, keyed_rows
from asr_core.lines import read_lines

_TIME = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PLACE = r"(?P<file>\S+)\s+(?P<channel>\S+)\s+"
_SAMPLED_LINES = 200
_NOT_SCORED = "IGNORE_TIME_SEGMENT_IN_SCORING"
_NOT_WORDS = ("<s>", "</s>", "<eps>")


class _Format(NamedTuple):
    line: re.Pattern[str]
    holds: str


_FORMATS = {
    "ctm": _Format(
        re.compile(
            rf"{_PLACE}(?P<start>{_TIME})\s+(?P<end>{_TIME})\s+(?P<words>\S+)(?:\s+\S+){{0,3}}"
        ),
        "a file, a channel, a start, a duration and a word",
    ),
    "stm": _Format(
        re.compile(
            rf"{_PLACE}(?P<speaker>\S+)\s+(?P<start>{_TIME})\s+(?P<end>{_TIME})"
            r"(?:\s+<[^\s<>]*>)?(?P<words>\s.*|)"
        ),
        "a file, a channel, a speaker, a start, an end and the words",
    ),
    # Sphinx writes a score after the id.
    "trn": _Format(
        re.compile(r"(?P<words>.*)\(\s*(?P<id>[^\s()]+)(?:\s+-?[\d.]+)?\s*\)"),
        "the words, and then the id in brackets",
    ),
}


def format_of(path: Path) -> str:
    """By the file's name, or else by its first lines. `text` is an id and its words."""
    for name in _FORMATS.keys() & {suffix[1:].lower() for suffix in path.suffixes[-2:]}:
        # Kaldi's recipes give these names to its own format too.
        if any(_FORMATS[name].line.fullmatch(line) for _, line in islice(_lines(path), 1)):
            return name
    lines = [line for _, line in islice(_lines(path), _SAMPLED_LINES)]
    for name, form in _FORMATS.items():
        matches = list(filter(None, map(form.line.fullmatch, lines)))
        if matches and len(matches) == len(lines):
            if name == "trn":  # and not a remark such as (laughs)
                is_it = 2 * len({each["id"] for each in matches}) > len(matches)
            else:  # and not a transcript of digits
                is_it = any("." in each["start"] and "." in each["end"] for each in matches)
            if is_it:
                return name
    return "text"


def read_transcripts(path: Path, database: sqlite3.Connection) -> Iterator[Row]:
    """The words of a ctm file are put together by the recording, and by the channel if several."""
    kind = format_of(path)
    if kind == "text":
        yield from keyed_rows(path)
    elif kind == "trn":
        yield from ((x["id"], _words(x), where) for where, x in _matches(path, kind))
    elif kind == "stm":
        yield from ((_id(x), _words(x), where) for where, x in _segments(path))
    else:
        _load_words(database, path)
        several = "SELECT min(channel) < max(channel) FROM words AS other WHERE file = words.file"
        query = f"SELECT file, channel, ({several}) FROM words GROUP BY file, channel"
        said = "SELECT word FROM words WHERE file = ? AND channel = ? ORDER BY start, rowid"
        for file, channel, is_one_of_several in database.execute(query):
            words = " ".join(word for (word,) in database.execute(said, (file, channel)))
            yield f"{file}-{channel}" if is_one_of_several else file, words, str(path)


def read_speakers(stm: Path) -> Iterator[Row]:
    return ((_id(each), each["speaker"], where) for where, each in _segments(stm))


def read_by_time(ctm: Path, stm: Path, database: sqlite3.Connection) -> Iterator[Row]:
    """As sclite does, give each word to the first segment that ends after the word's middle."""
    _load_words(database, ctm)
    database.execute("DROP TABLE IF EXISTS spans")
    database.execute("CREATE TABLE spans (file TEXT, channel TEXT, start REAL, end REAL, id TEXT)")
    spans = (
        (*_side(x), float(x["start"]), float(x["end"]), _id(x) if _is_scored(x) else None)
        for _, x in _matches(stm, "stm")
    )
    database.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?)", spans)
    said = "SELECT middle, word FROM words WHERE file = ? AND channel = ? ORDER BY start, rowid"
    ordered = database.execute("SELECT * FROM spans ORDER BY file, channel, start, rowid")
    for side, group in groupby(ordered, lambda row: row[:2]):
        segments, at = [(end, name, list[str]()) for *_, end, name in group], 0
        for middle, word in database.execute(said, side):
            while at + 1 < len(segments) and segments[at][0] <= middle:
                at += 1
            segments[at][2].append(word)
        if any(words for *_, words in segments):  # else the recording has not been decoded
            yield from ((name, " ".join(words), str(ctm)) for _, name, words in segments if name)
    strays = "SELECT file, channel FROM words EXCEPT SELECT file, channel FROM spans"
    yield from ((f"{file}-{channel}", "", str(ctm)) for file, channel in database.execute(strays))


def _load_words(database: sqlite3.Connection, ctm: Path) -> None:
    database.execute("DROP TABLE IF EXISTS words")
    database.execute("CREATE TABLE words (file TEXT, channel TEXT, start REAL, middle REAL, word)")
    rows = (
        (*_side(x), float(x["start"]), float(x["start"]) + float(x["end"]) / 2, _words(x))
        for _, x in _matches(ctm, "ctm")
    )
    database.executemany("INSERT INTO words VALUES (?, ?, ?, ?, ?)", rows)
    database.execute("CREATE INDEX by_side ON words (file, channel, start)")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((where, line) for where, line in read_lines(path) if not line.startswith(";;"))


def _matches(path: Path, kind: str) -> Iterator[tuple[str, re.Match[str]]]:
    for where, line in _lines(path):
        if not (match := _FORMATS[kind].line.fullmatch(line)):
            raise Refused(f"{where} must hold {_FORMATS[kind].holds}, as any {kind} line does.")
        yield where, match


def _segments(stm: Path) -> Iterator[tuple[str, re.Match[str]]]:
    return ((where, each) for where, each in _matches(stm, "stm") if _is_scored(each))


def _is_scored(segment: re.Match[str]) -> bool:
    return segment["words"].strip().upper() != _NOT_SCORED


def _side(match: re.Match[str]) -> tuple[str, str]:
    return match["file"], match["channel"].upper()


def _id(segment: re.Match[str]) -> str:
    start = round(1000 * float(segment["start"]))
    return "-".join([*_side(segment), f"{start:08d}", segment["speaker"]])


def _words(match: re.Match[str]) -> str:
    return " ".join(word for word in match["words"].split() if word not in _NOT_WORDS)
