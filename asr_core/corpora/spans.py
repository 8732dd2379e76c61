"""The span of its recording that a table's row or a JSON object stands for."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import soundfile

from asr_core.corpora import columns
from asr_core.corpora.entry import Entry, Span, duration_between
from asr_core.errors import Refused

ParseTime = Callable[[object, str, str], float | None]  # takes a value, its role and its place
_UNITS_PER_SECOND = (1000, 8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)
# A number, a time on a clock, or a pair of those. Ten digits are a date, counted from 1970.
_TIME = r"\d{1,9}(?:[:.,]\d+)*\s?(?:m?s)?"
_TIME_OR_PAIR = re.compile(rf"[\[(]?{_TIME}(?:\s*(?:,|-|-->)\s*{_TIME})?[\])]?")
_MAX_TIME_CHARACTERS = 60
_TOLERANCE_SECONDS = 0.5


class AudioSize(NamedTuple):
    """The length of a recording, and its sampling rate in Hz."""

    seconds: float
    rate: int


def read_span(
    row: Mapping[str, object], keys: Mapping[str, str], parse: ParseTime, where: str
) -> Span:
    """Return a row's start and duration in seconds. Both are None for the whole recording.

    A duration without a start is ignored, since it is only a note, and often not in seconds.

    Args:
        row: The values, by their keys or column names.
        keys: The row's key for each role that it has.
        parse: Turns one value into a number.
        where: The row's file and line, for error messages.
    """

    def read_time(role: str) -> float | None:
        if role not in keys:
            return None
        value = parse(row.get(keys[role]), role, where)
        return value / 1000 if value and columns.is_in_milliseconds(keys[role]) else value

    start = read_time("start")
    if start is None:
        _refuse_unknown_times(row, where)
        if "end" in keys and row.get(keys["end"]) not in (None, ""):
            raise Refused(f"{where} has an end, and no start. Give both, or neither.")
        return None, None
    end = read_time("end")
    if end is None:
        duration = read_time("duration")
        if duration is None:
            _refuse_unknown_times(row, where)
        return start, duration
    duration = None
    if not columns.is_in_milliseconds(keys["start"]):
        with suppress(Refused):
            duration = read_time("duration")
    return _convert_to_seconds(start, end, duration, where)


def resolve_span(entry: Entry, audio: Path, read_size: Callable[[Path], AudioSize | None]) -> None:
    """Apply an entry's times, or drop them if they only say where a clip was cut from.

    Args:
        entry: The entry, which is changed in place.
        audio: Its file, whose length tells the two cases apart.
        read_size: Returns a file's length and rate, or None if they are unknown.
    """
    if entry.samples:
        size = read_size(audio)
        first, end = entry.samples
        if size:
            entry.start = first / size.rate
            entry.duration = (end - first) / size.rate if end else None
        elif audio.is_file():  # A missing file is reported as such, and is looked for again.
            entry.unusable = f"{audio}: its segment counts samples, and its header cannot be read"
            entry.cause = "unreadable audio"
    elif entry.span_if_longer and entry.duration:
        size = read_size(audio)
        if size and size.seconds > entry.duration + _TOLERANCE_SECONDS:
            entry.start, duration = entry.span_if_longer()
            entry.duration = duration or entry.duration
    elif entry.may_be_precut and entry.start and entry.duration:
        size = read_size(audio)
        if size and size.seconds and is_precut(entry.start, entry.duration, size.seconds):
            entry.start = None
            entry.duration = None


def is_precut(start: float, duration: float, file_seconds: float) -> bool:
    """Return True if a file of `file_seconds` is just the `duration` from `start` of another."""
    return abs(file_seconds - duration) < min(_TOLERANCE_SECONDS, start / 2)


def read_header_size(audio: Path) -> AudioSize | None:
    """Return the size that the header of `audio` states, or None if it cannot be read.

    Preparation finds the true length, and reports the files that are unreadable.
    """
    with suppress(soundfile.SoundFileError, OSError, ValueError, TypeError):
        info = soundfile.info(audio)
        return AudioSize(info.duration, info.samplerate)
    return None


def _refuse_unknown_times(row: Mapping[str, object], where: str) -> None:
    for name in filter(columns.looks_like_a_time, row):
        value = str(row[name])
        if len(value) <= _MAX_TIME_CHARACTERS and _TIME_OR_PAIR.fullmatch(value):
            raise Refused(
                f"{where}: {name!r} ({value}) looks like a time in the recording, but its meaning "
                "or its unit is unknown. Give `start` and `end` in seconds, or `start_ms` and "
                f"`end_ms`. If the text is for the whole file, rename it to 'note_{name}'."
            )


def _convert_to_seconds(start: float, end: float, duration: float | None, where: str) -> Span:
    """Return the span. The times count samples or milliseconds if the duration shows that."""
    length = duration_between(start, end, where) or 0.0
    if duration and duration > 0.1 and start.is_integer() and end.is_integer():
        unit = min(_UNITS_PER_SECOND, key=lambda unit: abs(length / unit - duration))
        if abs(length / unit - duration) <= max(0.011, 0.02 * duration):
            return start / unit, length / unit
    return start, length
