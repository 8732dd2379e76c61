"""What the readers of all formats say about one transcript."""

from typing import NamedTuple

from asr_core.scoring.wording import Wording


class Item(NamedTuple):
    """A reference or a hypothesis as its file has it, before any normalisation."""

    id: str
    wording: Wording
    where: str  # The file, and the line if that is known.
    recording: str | None = None  # The audio's path, or an stm file's name for it.
    start: float | None = None  # The start in the recording in seconds, if it is a segment.
    speaker: str | None = None
    language: str | None = None
