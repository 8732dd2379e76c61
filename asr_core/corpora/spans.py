"""The stretch of its recording that a table's row or a JSON object stands for."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import soundfile

from asr_core.corpora import columns
from asr_core.corpora.entry import Entry, Span, length
from asr_core.errors import Refused

ReadTime = Callable[[object, str, str], float | None]  # from a value, its role and its place
_UNITS_A_SECOND = (1000, 8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)
# A number, a time on a clock, or a pair of those. Ten digits are a date, counted from 1970.
_TIME = r"\d{1,9}(?:[:.,]\d+)*\s?(?:m?s)?"
_TIMES = re.compile(rf"[\[(]?{_TIME}(?:\s*(?:,|-|-->)\s*{_TIME})?[\])]?")
_LONGEST_TIMES = 60  # characters
_SLACK_SECONDS = 0.5


def read_span(
    row: Mapping[str, object], names: Mapping[str, str], read: ReadTime, where: str
) -> Span:
    """Return the start and the duration in seconds; both are None for the whole recording.

    `names` gives the row's key for each role that it has. By itself a duration is a mere note, and
    often not in seconds.
    """

    def time(role: str) -> float | None:
        value = read(row.get(names[role]), role, where) if role in names else None
        return value and value / (columns.units_a_second(names[role]) or 1)

    start = time("start")
    if start is None:
        _refuse_other_times(row, where)
        if "end" in names and row.get(names["end"]) not in (None, ""):
            raise Refused(f"{where} has an end, and no start. Give both, or neither.")
        return None, None
    end = time("end")
    duration = None
    if end is None:
        duration = time("duration")
        if duration is None:
            _refuse_other_times(row, where)
        return start, duration
    if not columns.units_a_second(names["start"]):
        with suppress(Refused):
            duration = time("duration")
    return _in_seconds(start, end, duration, where)


def settle_span(entry: Entry, audio: Path, seconds_of: Callable[[Path], float | None]) -> None:
    """Drop times that only say where a clip was cut from, which the clip's length shows."""
    if entry.span_if_longer and entry.duration:
        if (seconds_of(audio) or 0) > entry.duration + _SLACK_SECONDS:
            start, duration = entry.span_if_longer()
            entry.start = start
            entry.duration = duration or entry.duration
    elif entry.may_be_cut_out and entry.start and entry.duration:
        whole = seconds_of(audio)
        if whole and abs(whole - entry.duration) < min(_SLACK_SECONDS, entry.start / 2):
            entry.start = None
            entry.duration = None


def stated_seconds(audio: Path) -> float | None:
    """Read the header alone. Preparation finds the true length, and says what is unreadable."""
    with suppress(soundfile.SoundFileError, OSError, ValueError, TypeError):
        return float(soundfile.info(audio).duration)
    return None


def _refuse_other_times(row: Mapping[str, object], where: str) -> None:
    for name in filter(columns.looks_like_a_time, row):
        value = str(row[name])
        if len(value) <= _LONGEST_TIMES and _TIMES.fullmatch(value):
            raise Refused(
                f"{where}: {name!r} ({value}) looks like a time in the recording, but its meaning "
                "or its unit is unknown. Give `start` and `end` in seconds, or `start_ms` and "
                f"`end_ms`. If the text is for the whole file, rename it to 'note_{name}'."
            )


def _in_seconds(start: float, end: float, duration: float | None, where: str) -> Span:
    """The start and the length. They count samples or milliseconds if the duration shows that."""
    size = length(start, end, where) or 0.0
    if duration and duration > 0.1 and start.is_integer() and end.is_integer():
        unit = min(_UNITS_A_SECOND, key=lambda each: abs(size / each - duration))
        if abs(size / unit - duration) <= max(0.011, 0.02 * duration):
            return start / unit, size / unit
    return start, size
