"""sclite's formats: trn, stm and ctm."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr_core.errors import Refused
from asr_core.scoring.item import Item
from asr_core.scoring.wording import Wording, WordingBuilder, merged, parse
from asr_core.storage.lines import read_lines

_TIME = r"-?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
_PLACE = r"(?P<file>\S+)\s+(?P<channel>\S+)\s+"
_SAMPLED_LINES = 200
_NOT_SCORED = re.compile("IGNORE_?TIME_?SEGMENT_?IN_?SCORING", re.IGNORECASE)


class _Format(NamedTuple):
    line: re.Pattern[str]
    holds: str


_FORMATS = {
    "ctm": _Format(
        re.compile(
            rf"{_PLACE}(?P<start>{_TIME}|\*)\s+(?P<end>{_TIME}|\*)\s+(?P<words>\S+)"
            rf"(?:\s+(?:{_TIME}|(?i:NA|nan))(?:\s+\S+){{0,2}})?"
        ),
        "a file, a channel, a start, a duration, a word and perhaps a confidence",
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


def format_of(path: Path) -> str | None:
    """Return `trn`, `stm`, `ctm` or None, by the file's name or else by its first lines.

    Most of the lines are enough, so that a broken one is refused and does not change the format.
    """
    lines = [line for _, line in islice(_lines(path), _SAMPLED_LINES)]
    for name in _FORMATS.keys() & {suffix[1:].lower() for suffix in path.suffixes[-2:]}:
        # Kaldi's recipes give these names to its own format too.
        if 2 * sum(bool(_FORMATS[name].line.fullmatch(line)) for line in lines) >= len(lines):
            return name
    for name, form in _FORMATS.items():
        matches = list(filter(None, map(form.line.fullmatch, lines)))
        if name == "trn":  # A remark such as (laughs) comes again, and ends only some lines.
            is_it = 2 * len({each["id"] for each in matches}) > len(matches) > 0.8 * len(lines)
        else:  # A transcript of digits has no fractions.
            has_times = any(not (x["start"] + x["end"]).isdigit() for x in matches)
            is_it = has_times and 2 * len(matches) > len(lines)
        if is_it:
            return name
    return None


def read_trn(path: Path) -> Iterator[Item]:
    for where, line in _matches(path, "trn"):
        yield Item(line["id"], parse(line["words"], where), where)


def read_stm(path: Path) -> Iterator[Item]:
    for where, line in _matches(path, "stm"):
        if not _NOT_SCORED.search(line["words"]):
            wording = parse(line["words"], where)
            start = _seconds(line["start"])
            yield Item(_segment_id(line), wording, where, line["file"], start, line["speaker"])


def has_ignored_segments(stm: Path) -> bool:
    return any(_NOT_SCORED.search(line["words"]) for _, line in _matches(stm, "stm"))


def read_ctm(path: Path) -> Iterator[Item]:
    """Put the words together by the recording, and by the channel if it has several."""
    with closing(sqlite3.connect("")) as database:
        _load_words(database, path)
        query = "SELECT file, channel FROM words GROUP BY file, channel"
        for file, sides in groupby(database.execute(query), lambda row: row[0]):
            channels = [channel for _, channel in sides]
            for channel in channels:
                words = _words(database, file, channel)
                wording = merged([part for _, parts in words for part in parts])
                yield Item(f"{file}-{channel}" if channels[1:] else file, wording, str(path))


def read_ctm_by_segment(ctm: Path, stm: Path) -> Iterator[Item]:
    """Give each word to the first segment that ends after its middle, or else to the last one."""
    with closing(sqlite3.connect("")) as database:
        _load_words(database, ctm)
        _load_segments(database, stm)
        query = "SELECT file, channel FROM words GROUP BY file, channel"
        for file, sides in groupby(database.execute(query), lambda row: row[0]):
            channels = [channel for _, channel in sides]
            for channel in channels:
                segments = _segments(database, file, channel, is_only_channel=not channels[1:])
                if not segments:  # It is reported, as any id is that the reference lacks.
                    yield Item(f"{file}-{channel}", [], str(ctm))
                    continue
                shares = _share_out(_words(database, file, channel), [end for _, end in segments])
                for (name, _), wording in zip(segments, shares, strict=True):
                    if name is not None:
                        yield Item(name, merged(wording), str(ctm))


def _share_out(words: Iterable[tuple[float, Wording]], ends: list[float]) -> list[Wording]:
    shares: list[Wording] = [[] for _ in ends]
    segment = 0
    for middle, wording in words:
        while segment + 1 < len(ends) and ends[segment] <= middle:
            segment += 1
        shares[segment] += wording
    return shares


def _load_segments(database: sqlite3.Connection, stm: Path) -> None:
    database.execute("CREATE TABLE segments (file TEXT COLLATE NOCASE, channel, start, end, id)")
    for _, line in _matches(stm, "stm"):
        name = None if _NOT_SCORED.search(line["words"]) else _segment_id(line)
        # sclite's precision decides where a word goes whose middle is just at a segment's end.
        end = float(np.float32(_seconds(line["end"])))
        row = (*_side(line), _seconds(line["start"]), end, name)
        database.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?)", row)
    database.execute("CREATE INDEX segments_by_side ON segments (file, channel, start)")


def _segments(
    database: sqlite3.Connection, file: str, channel: str, *, is_only_channel: bool
) -> list[tuple[str | None, float]]:
    """Return the id and the end of each segment. The id is None if it is not to be scored."""
    query = "SELECT DISTINCT channel FROM segments WHERE file = ?"
    channels = database.execute(query, [file]).fetchall()
    if is_only_channel and len(channels) == 1:  # One file may call it 1, and the other A.
        channel = channels[0][0]
    query = "SELECT id, end FROM segments WHERE file = ? AND channel = ? ORDER BY start, rowid"
    return database.execute(query, (file, channel)).fetchall()


def _load_words(database: sqlite3.Connection, ctm: Path) -> None:
    database.execute("CREATE TABLE words (file, channel, start, middle, wording)")
    database.executemany("INSERT INTO words VALUES (?, ?, ?, ?, ?)", _timed_words(ctm))
    database.execute("CREATE INDEX words_by_side ON words (file, channel, start)")


def _words(
    database: sqlite3.Connection, file: str, channel: str
) -> Iterator[tuple[float, Wording]]:
    """Yield the middle and the wording of each word, in the order of time."""
    query = "SELECT middle, wording FROM words WHERE file = ? AND channel = ? ORDER BY start, rowid"
    for middle, wording in database.execute(query, (file, channel)):
        yield middle, json.loads(wording)


def _timed_words(ctm: Path) -> Iterator[tuple[str, str, float, float, str]]:
    """Yield a row for each word. Alternatives share one, with the first start and last middle."""
    builder = WordingBuilder()
    starts: list[float] = []
    middles: list[float] = []
    start = 0.0
    opening = (str(ctm), ("", ""))
    for where, line in _matches(ctm, "ctm"):
        if not builder.depth:
            opening = (where, _side(line))
        elif _side(line) != opening[1]:
            break
        word = line["words"]
        if word.upper() in ("<ALT>", "<ALT_END>") and builder.is_alternative_empty:
            builder.add_word("@")
        if word.upper() == "<ALT_BEGIN>":
            builder.open(where)
        elif word.upper() == "<ALT>":
            builder.separate(where)
        elif word.upper() == "<ALT_END>":
            builder.close(where)
        else:
            builder.add_word(word)
            if "*" not in line["start"] + line["end"]:
                starts.append(_seconds(line["start"]))
                middles.append(starts[-1] + _seconds(line["end"]) / 2)
            elif word != "@":
                raise Refused(f"{where} has a word without times. Give its start and duration.")
        if not builder.depth:
            start = min(starts, default=start)
            wording = json.dumps(builder.finish(where))
            yield (*_side(line), start, max(middles, default=0.0), wording)
            builder = WordingBuilder()
            starts.clear()
            middles.clear()
    builder.finish(opening[0])


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((where, line) for where, line in read_lines(path) if not line.startswith(";;"))


def _matches(path: Path, kind: str) -> Iterator[tuple[str, re.Match[str]]]:
    for where, line in _lines(path):
        match = _FORMATS[kind].line.fullmatch(line)
        if not match:
            raise Refused(f"{where} must hold {_FORMATS[kind].holds}, as any {kind} line does.")
        yield where, match


def _seconds(written: str) -> float:
    return float(written.replace(",", "."))


def _side(line: re.Match[str]) -> tuple[str, str]:
    return line["file"], line["channel"].upper()


def _segment_id(line: re.Match[str]) -> str:
    start = round(1000 * _seconds(line["start"]))
    return "-".join([*_side(line), f"{start:08d}", line["speaker"]])
