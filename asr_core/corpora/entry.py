"""What all formats' readers share."""

import math
from dataclasses import dataclass
from typing import Any

from asr_core.errors import Refused


@dataclass
class ReadOptions:
    audio_dir: str | None = None  # the first place to look for audio with a relative path
    audio_column: str | None = None
    text_column: str | None = None
    allow_commands: bool = False


@dataclass(slots=True)
class Entry:
    """An utterance as its file has it. The fields mean what those of `Utterance` do."""

    where: str  # file:line
    audio: str
    text: str | None  # None: it is missing
    id: str | None = None  # None: it is made from the audio's name
    speaker: str | None = None
    start: float | None = None
    duration: float | None = None
    channel: int | None = None
    is_command: bool = False
    features: dict[str, Any] | None = None  # for when there is no audio
    unusable: str | None = None  # why
    language: str | None = None
    columns: dict[str, Any] | None = None


def seconds(value: object, name: str, where: str) -> float | None:
    """A time, also with a decimal comma; None if none is given."""
    if value is None or value == "":
        return None
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e9:
        raise Refused(f"{where}: the {name} {str(value)[:40]!r} is not a number of seconds.")
    return number


def length(start: float | None, end: float | None, where: str) -> float | None:
    if end is not None and end < (start or 0):
        raise Refused(f"{where}: the end, {end:g} s, is before the start, {start:g} s.")
    return None if end is None else end - (start or 0)
