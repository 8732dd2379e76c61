"""What the readers of all formats share: their options, their result, and parsers of fields."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asr_core.errors import Refused

NOTE = "row without an utterance"  # a cause of being left out
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
Span = tuple[float | None, float | None]  # a start and a duration, in seconds


@dataclass
class ReadOptions:
    """How manifests are read.

    Attributes:
        audio_dir: The first folder in which audio with a relative path is looked for.
        audio_column: The manifest's column or key of the audio path, if its name is not a usual
            one.
        text_column: The manifest's column or key of the transcript, if its name is not a usual one.
        allow_commands: Whether to run the shell commands that a manifest gives in place of files,
            as Kaldi's `wav.scp` may. Each runs once, and its output is kept.
    """

    audio_dir: str | None = None
    audio_column: str | None = None
    text_column: str | None = None
    allow_commands: bool = False


class UntranscribedOptions(ReadOptions):
    """Options under which a manifest need not have transcripts."""


@dataclass(slots=True)
class Entry:
    """An utterance as its manifest states it, before its file is found and its text normalised.

    Fields that `Utterance` or `Place` have too mean the same here.
    """

    where: str  # file:line
    audio: str
    text: str | None  # None if the transcript is missing
    id: str | None = None  # None if it is to be made from the audio's name
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | tuple[int, ...] | None = None
    is_command: bool = False
    features: dict[str, Any] | None = None  # used only if there is no audio
    unusable: str | None = None  # the reason for leaving it out
    cause: str = "missing audio"  # what it is then counted as
    language: str | None = None
    columns: dict[str, Any] | None = None
    side: int | None = None
    within: tuple[int, int | None] | None = None
    member: str | None = None  # the audio's name in its archive
    more_audio: tuple[str, ...] = ()
    cell: tuple[str, int] | None = None
    loudness: float | None = None
    # The first sample and the end, which become times once the file's rate is known.
    samples: tuple[int, int | None] | None = None
    # A row such as a table's total is taken for a note if no file has its name.
    may_be_a_note: bool = False
    # The times may only record where a clip was cut from, which the length of the audio shows.
    may_be_precut: bool = False
    # This reads times that apply only if the audio is longer than `duration`.
    span_if_longer: Callable[[], Span] | None = None


def parse_side(channel: object) -> int | None:
    """Return 0 or 1 if `channel` names a side of a call, as A and B do, and otherwise None."""
    return _SIDES.get(str(channel).strip().lower())


def parse_seconds(value: object, role: str, where: str) -> float | None:
    """Parse a time, which may have a decimal comma or look like `0:20:00.5`.

    Args:
        value: The time as written. If it is None or empty, the result is None.
        role: What the time is, such as "start", for the error message.
        where: Its file and line, for the error message.
    """
    if value is None or value == "":
        return None
    if clock := _CLOCK.fullmatch(str(value)):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e10:
        raise Refused(f"{where}: the {role} {str(value)[:40]!r} is not a number of seconds.")
    return number


def duration_between(start: float | None, end: float | None, where: str) -> float | None:
    """Return the time from `start` to `end`, or None without an end. `where` is for errors."""
    if end is None:
        return None
    if end < (start or 0):
        raise Refused(f"{where}: the end, {end:g} s, is before the start, {start:g} s.")
    return end - (start or 0)
