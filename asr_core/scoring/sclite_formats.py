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

from asr_core.corpora.stm import FIELDS, FILE_AND_CHANNEL, LINE, NOT_SCORED, TIME
from asr_core.errors import Refused
from asr_core.scoring.item import Item
from asr_core.scoring.wording import Wording, WordingBuilder, merge_texts, parse
from asr_core.storage.lines import read_lines

_SAMPLED_LINES = 200


class _Format(NamedTuple):
    line: re.Pattern[str]
    fields: str


_FORMATS = {
    "ctm": _Format(
        re.compile(
            rf"{FILE_AND_CHANNEL}(?P<start>{TIME}|\*)\s+(?P<end>{TIME}|\*)\s+(?P<words>\S+)"
            rf"(?:\s+(?:{TIME}|(?i:NA|nan))(?:\s+\S+){{0,2}})?"
        ),
        "a file, a channel, a start, a duration, a word and perhaps a confidence",
    ),
    "stm": _Format(LINE, FIELDS),
    # Sphinx writes a score after the id.
    "trn": _Format(
        re.compile(r"(?P<words>.*)\(\s*(?P<id>[^\s()]+)(?:\s+-?[\d.]+)?\s*\)"),
        "the words, and then the id in brackets",
    ),
}


def detect_format(path: Path) -> str | None:
    """Return `trn`, `stm`, `ctm` or None, by the name of `path` or else by its first lines.

    Most of the lines are enough, so that a broken one is refused and does not change the format.
    """
    lines = [line for _, line in islice(_read_lines(path), _SAMPLED_LINES)]
    for name in _FORMATS.keys() & {suffix[1:].lower() for suffix in path.suffixes[-2:]}:
        # Kaldi's recipes give these names to its own format too.
        if 2 * sum(bool(_FORMATS[name].line.fullmatch(line)) for line in lines) >= len(lines):
            return name
    for name, form in _FORMATS.items():
        matches = [match for line in lines if (match := form.line.fullmatch(line))]
        if name == "trn":  # A remark such as (laughs) comes again, and ends only some lines.
            fits = 2 * len({each["id"] for each in matches}) > len(matches) > 0.8 * len(lines)
        else:  # A transcript of digits has no fractions.
            has_times = any(not (x["start"] + x["end"]).isdigit() for x in matches)
            fits = has_times and 2 * len(matches) > len(lines)
        if fits:
            return name
    return None


def read_trn(path: Path) -> Iterator[Item]:
    """Yield the utterances of the trn file `path`."""
    for where, line in _match_lines(path, "trn"):
        yield Item(line["id"], parse(line["words"], where), where)


def read_stm(path: Path) -> Iterator[Item]:
    """Yield the segments of the stm file `path` that are to be scored."""
    for where, line in _match_lines(path, "stm"):
        if not NOT_SCORED.search(line["words"]):
            wording = parse(line["words"], where)
            start = _parse_seconds(line["start"])
            yield Item(_segment_id(line), wording, where, line["file"], start, line["speaker"])


def has_ignored_segments(stm: Path) -> bool:
    """Return whether the file `stm` has a segment with IGNORE_TIME_SEGMENT_IN_SCORING."""
    return any(NOT_SCORED.search(line["words"]) for _, line in _match_lines(stm, "stm"))


def read_ctm(path: Path) -> Iterator[Item]:
    """Yield the words of the ctm file `path` by recording, and by channel if it has several."""
    with closing(sqlite3.connect("")) as database:
        _load_words(database, path)
        for file, channels in _query_channels(database):
            for channel in channels:
                words = _query_words(database, file, channel)
                wording = merge_texts([part for _, parts in words for part in parts])
                yield Item(f"{file}-{channel}" if len(channels) > 1 else file, wording, str(path))


def read_ctm_by_segment(ctm: Path, stm: Path) -> Iterator[Item]:
    """Yield the words of the file `ctm` by the segments of the file `stm`.

    Each word goes to the first segment that ends after its middle, or else to the last one.
    """
    with closing(sqlite3.connect("")) as database:
        _load_words(database, ctm)
        _load_segments(database, stm)
        for file, channels in _query_channels(database):
            for channel in channels:
                segments = _query_segments(
                    database, file, channel, is_only_channel=len(channels) == 1
                )
                if not segments:  # It is reported, as any id is that the reference lacks.
                    yield Item(f"{file}-{channel}", [], str(ctm))
                    continue
                shares = _assign_to_segments(
                    _query_words(database, file, channel), [end for _, end in segments]
                )
                for (name, _), wording in zip(segments, shares, strict=True):
                    if name is not None:
                        yield Item(name, merge_texts(wording), str(ctm))


def _assign_to_segments(words: Iterable[tuple[float, Wording]], ends: list[float]) -> list[Wording]:
    shares: list[Wording] = [[] for _ in ends]
    segment = 0
    for middle, wording in words:
        while segment + 1 < len(ends) and ends[segment] <= middle:
            segment += 1
        shares[segment] += wording
    return shares


def _load_segments(database: sqlite3.Connection, stm: Path) -> None:
    database.execute("CREATE TABLE segments (file TEXT COLLATE NOCASE, channel, start, end, id)")
    for _, line in _match_lines(stm, "stm"):
        name = None if NOT_SCORED.search(line["words"]) else _segment_id(line)
        # sclite's precision decides where a word goes whose middle is just at a segment's end.
        end = float(np.float32(_parse_seconds(line["end"])))
        row = (*_channel_key(line), _parse_seconds(line["start"]), end, name)
        database.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?)", row)
    database.execute("CREATE INDEX segments_by_side ON segments (file, channel, start)")


def _query_segments(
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
    database.executemany("INSERT INTO words VALUES (?, ?, ?, ?, ?)", _parse_ctm(ctm))
    database.execute("CREATE INDEX words_by_side ON words (file, channel, start)")


def _query_channels(database: sqlite3.Connection) -> Iterator[tuple[str, list[str]]]:
    """Yield each file that has words, with its channels."""
    query = "SELECT file, channel FROM words GROUP BY file, channel"
    for file, rows in groupby(database.execute(query), lambda row: row[0]):
        yield file, [channel for _, channel in rows]


def _query_words(
    database: sqlite3.Connection, file: str, channel: str
) -> Iterator[tuple[float, Wording]]:
    """Yield the middle and the wording of each word, in the order of time."""
    query = "SELECT middle, wording FROM words WHERE file = ? AND channel = ? ORDER BY start, rowid"
    for middle, wording in database.execute(query, (file, channel)):
        yield middle, json.loads(wording)


def _parse_ctm(ctm: Path) -> Iterator[tuple[str, str, float, float, str]]:
    """Yield a row for each word. Alternatives share one, with the first start and last middle."""
    builder = WordingBuilder()
    starts: list[float] = []
    middles: list[float] = []
    start = 0.0
    # These say where the word or the alternatives that are being read have begun.
    opening_line = str(ctm)
    opening_channel = ("", "")
    for where, line in _match_lines(ctm, "ctm"):
        if not builder.depth:
            opening_line = where
            opening_channel = _channel_key(line)
        elif _channel_key(line) != opening_channel:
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
                starts.append(_parse_seconds(line["start"]))
                middles.append(starts[-1] + _parse_seconds(line["end"]) / 2)
            elif word != "@":
                raise Refused(f"{where} has a word without times. Give its start and duration.")
        if not builder.depth:
            start = min(starts, default=start)
            wording = json.dumps(builder.finish(where))
            yield (*_channel_key(line), start, max(middles, default=0.0), wording)
            builder = WordingBuilder()
            starts.clear()
            middles.clear()
    builder.finish(opening_line)


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((where, line) for where, line in read_lines(path) if not line.startswith(";;"))


def _match_lines(path: Path, kind: str) -> Iterator[tuple[str, re.Match[str]]]:
    for where, line in _read_lines(path):
        match = _FORMATS[kind].line.fullmatch(line)
        if not match:
            raise Refused(f"{where} must hold {_FORMATS[kind].fields}, as any {kind} line does.")
        yield where, match


def _parse_seconds(written: str) -> float:
    return float(written.replace(",", "."))


def _channel_key(line: re.Match[str]) -> tuple[str, str]:
    return line["file"], line["channel"].upper()


def _segment_id(line: re.Match[str]) -> str:
    start = round(1000 * _parse_seconds(line["start"]))
    return "-".join([*_channel_key(line), f"{start:08d}", line["speaker"]])
