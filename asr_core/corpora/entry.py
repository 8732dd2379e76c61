"""What all formats' readers share."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asr_core.errors import Refused

NOTE = "row without an utterance"  # a cause of being left out
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
Span = tuple[float | None, float | None]  # a start and a duration


@dataclass
class ReadOptions:
    audio_dir: str | None = None  # the first place to look for audio with a relative path
    audio_column: str | None = None
    text_column: str | None = None
    allow_commands: bool = False


class AudioAlone(ReadOptions):
    """With these, a manifest need not have transcripts."""


@dataclass(slots=True)
class Entry:
    """An utterance as its file has it. The fields mean what those of `Utterance` and `Place` do."""

    where: str  # file:line
    audio: str
    text: str | None  # None: it is missing
    id: str | None = None  # None: it is made from the audio's name
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | tuple[int, ...] | None = None
    is_command: bool = False
    features: dict[str, Any] | None = None  # for when there is no audio
    unusable: str | None = None  # why
    cause: str = "missing audio"  # what it is then counted as
    language: str | None = None
    columns: dict[str, Any] | None = None
    side: int | None = None
    within: tuple[int, int | None] | None = None
    member: str | None = None  # its name in the archive
    more_audio: tuple[str, ...] = ()
    may_be_a_note: bool = False  # such as a table's total. It is one if there is no such file.
    # Times may only note where a clip was cut from. The length of the audio tells.
    may_be_cut_out: bool = False
    span_if_longer: Callable[[], Span] | None = None  # reads them, if they are no such note


def side_of(channel: object) -> int | None:
    """0 or 1 for a side of a call, as in A and B; None for anything else."""
    return _SIDES.get(str(channel).strip().lower())


def seconds(value: object, name: str, where: str) -> float | None:
    """A time, also with a decimal comma or as on a clock; None if none is given."""
    if value is None or value == "":
        return None
    if clock := _CLOCK.fullmatch(str(value)):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e10:
        raise Refused(f"{where}: the {name} {str(value)[:40]!r} is not a number of seconds.")
    return number


def length(start: float | None, end: float | None, where: str) -> float | None:
    if end is not None and end < (start or 0):
        raise Refused(f"{where}: the end, {end:g} s, is before the start, {start:g} s.")
    return None if end is None else end - (start or 0)
