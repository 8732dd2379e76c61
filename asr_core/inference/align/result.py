"""Where the lines of a transcript are, which of them are fit to train on, and the formats."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from praatio.utilities.constants import Interval
from praatio.utilities.textgrid_io import getTextgridAsStr

from asr_core.errors import require, require_choice
from asr_core.inference.transcript import as_json
from asr_core.inference.words import Word

MIN_CONFIDENCE = 0.4
LONGEST_ROW_SECONDS = 40.0  # the default of data.max_seconds
_KEEPABLE = ("unspelt", "long")


class Line(NamedTuple):
    """The times are None, and the confidence is 0, if the line has not been found."""

    start: float | None  # in seconds
    end: float | None
    confidence: float
    text: str  # as it was given
    words: list[Word]  # as the model's transcripts have them


class Row(NamedTuple):
    """A line as training takes it."""

    start: float | None
    end: float | None
    confidence: float
    text: str  # without its label, time stamps and markers
    speaker: str | None
    problem: str | None  # None if it is fit, or else empty, missing, doubtful, unspelt or long


class Reading(NamedTuple):
    """What a line's text has turned out to hold."""

    speech: str
    speaker: str | None
    has_words: bool
    is_all_spelt: bool


class Alignment(list[Line]):
    """A `Line` for each line of the transcript, in its order."""

    def __init__(self, lines: Iterable[Line], readings: list[Reading], duration: float) -> None:
        super().__init__(lines)
        self.duration = duration  # of the recording, in seconds
        # A copy, since a caller may sort or shorten the list.
        self._read = list(zip(self, readings, strict=True))

    def rows(self, min_confidence: float = MIN_CONFIDENCE, keep: Collection[str] = ()) -> list[Row]:
        """Return a row for each line, with the reason if it is unfit to train on.

        Args:
            min_confidence: A line below this is doubtful.
            keep: Any of "unspelt" and "long", which then are no problem.
        """
        require(0 <= min_confidence <= 1, "min_confidence", min_confidence, "from 0 to 1")
        for problem in keep:
            require_choice("keep", problem, _KEEPABLE)

        def problem_of(line: Line, reading: Reading) -> str | None:
            if line.start is None or line.end is None:
                return "missing" if reading.has_words else "empty"
            if not reading.is_all_spelt and "unspelt" not in keep:
                return "unspelt"
            if line.confidence < min_confidence:
                return "doubtful"
            if line.end - line.start > LONGEST_ROW_SECONDS and "long" not in keep:
                return "long"
            return None

        return [
            Row(line.start, line.end, line.confidence, x.speech, x.speaker, problem_of(line, x))
            for line, x in self._read
        ]

    def json(self, min_confidence: float = MIN_CONFIDENCE, keep: Collection[str] = ()) -> str:
        """Return every line, with its speaker and the problem that `rows` gives it."""
        segments = []
        for (line, _), row in zip(self._read, self.rows(min_confidence, keep), strict=True):
            more = {"speaker": row.speaker, "problem": row.problem, "words": as_json(line.words)}
            segments.append(line._asdict() | more)
        return json.dumps({"segments": segments}, ensure_ascii=False) + "\n"

    def textgrid(self) -> str:
        """Return the lines that were found in Praat's format, with two tiers for each speaker."""
        tiers: dict[str, list[Interval]] = {}
        for line, reading in self._read:
            if line.start is not None and line.end is not None:
                owner = f"{reading.speaker} - " if reading.speaker else ""
                _add(tiers.setdefault(f"{owner}lines", []), line.start, line.end, reading.speech)
                for word in line.words:
                    _add(tiers.setdefault(f"{owner}words", []), word.start, word.end, word.text)
        span = {"xmin": 0.0, "xmax": self.duration}
        described = [
            {"class": "IntervalTier", "name": name, "entries": intervals, **span}
            for name, intervals in (tiers or {"lines": [], "words": []}).items()
        ]
        grid = {"tiers": described, **span}
        return getTextgridAsStr(grid, "long_textgrid", includeBlankSpaces=True)


def _add(tier: list[Interval], start: float, end: float, label: str) -> None:
    """Add an interval, which Praat needs to have a length and to follow the last."""
    start = max(start, tier[-1].end) if tier else start
    if start < end:
        tier.append(Interval(start, end, label))
    elif tier:
        tier[-1] = tier[-1]._replace(label=f"{tier[-1].label} {label}")
