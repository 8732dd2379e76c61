"""NIST's STM files, as TED-LIUM has them: a line for each segment of a long recording."""

import re
from collections.abc import Iterator
from pathlib import Path

from asr_core.corpora.entry import Entry, duration_between, parse_seconds, parse_side
from asr_core.errors import Refused
from asr_core.storage.lines import read_lines

SUFFIX = ".stm"
TIME = r"-?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
FILE_AND_CHANNEL = r"(?P<file>\S+)\s+(?P<channel>\S+)\s+"
LINE = re.compile(
    rf"{FILE_AND_CHANNEL}(?P<speaker>\S+)\s+(?P<start>{TIME})\s+(?P<end>{TIME})"
    r"(?:\s+<[^\s<>]*>)?(?P<words>\s.*|)"
)
FIELDS = "a file, a channel, a speaker, a start, an end and the words"
NOT_SCORED = re.compile("IGNORE_?TIME_?SEGMENT_?IN_?SCORING", re.IGNORECASE)
_ALTERNATIVES = re.compile(r"\{([^{}/]*)/[^{}]*\}")
# These are TED-LIUM's: "they 're", a pronunciation's number as in "the(2)", and an id at the end.
_SPLIT_SUFFIX = re.compile(r"(?<=\w) (?='(?:s|t|d|m|re|ve|ll|clock)\b)", re.IGNORECASE)
_VARIANT_OR_ID = re.compile(r"(?<=\S)\(\d\)|\(\S+-\d+\.\d+-\S+\)$")


def is_stm(path: Path) -> bool:
    """Return True if `path` has the suffix of an STM file, which may be compressed."""
    return SUFFIX in (suffix.lower() for suffix in path.suffixes[-2:])


def read_stm(path: Path) -> Iterator[Entry]:
    """Yield the segments of the file at `path`, but for those that are marked as not scored."""
    counts_from_zero = any(line["channel"] == "0" for _, line in _match_lines(path))
    for where, line in _match_lines(path):
        if NOT_SCORED.search(line["words"]):
            continue
        start = parse_seconds(line["start"], "start", where)
        duration = duration_between(start, parse_seconds(line["end"], "end", where), where)
        side = parse_side(line["channel"])
        if line["channel"].isdecimal():
            side = int(line["channel"]) - (0 if counts_from_zero else 1)
        text = _clean(line["words"])
        yield Entry(where, line["file"], text, None, line["speaker"], start, duration, side=side)


def _match_lines(path: Path) -> Iterator[tuple[str, re.Match[str]]]:
    for where, line in read_lines(path):
        if not line.startswith(";;"):
            match = LINE.fullmatch(line)
            if not match:
                raise Refused(f"{where} is no line of an STM file. It must have {FIELDS}.")
            yield where, match


def _clean(words: str) -> str:
    """Return a segment's words as they are written elsewhere, with the first of alternatives."""
    words = _ALTERNATIVES.sub(lambda match: match[1].replace("@", ""), words)
    return _SPLIT_SUFFIX.sub("", " ".join(_VARIANT_OR_ID.sub("", words).split()))
