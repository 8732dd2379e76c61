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
MAX_ROW_SECONDS = 40.0  # the default of data.max_seconds
_KEEPABLE = ("unspelt", "long")


class Line(NamedTuple):
    """An aligned line of a transcript.

    Attributes:
        start: Its start in seconds, with a margin of up to 0.35 s that stops halfway to other
            speech. It is None if the line was not found.
        end: Its end, likewise.
        confidence: exp(-c / 4), where c is the log probability that the text loses against the
            model's own hypothesis in the line's worst 1.2 s. Speech within 1 s that no line
            accounts for counts too. It is not calibrated, and is 0 only for a line that was not
            found. A line of numbers alone gets 0.0001. So does one of over 100 tokens, which is
            searched in parts, if some part is not found.
        text: The line as it was given.
        words: Its words as the model's transcripts would have them, without any that were not
            found.
    """

    start: float | None
    end: float | None
    confidence: float
    text: str
    words: list[Word]


class Row(NamedTuple):
    """An aligned line as training takes it. Its times and confidence are those of its `Line`.

    Attributes:
        text: The line without its speaker's label, time stamps and markers.
        speaker: The speaker, if a label names one.
        problem: None if it is fit to train on; else "empty", "missing", "doubtful", "unspelt" or
            "long".
    """

    start: float | None
    end: float | None
    confidence: float
    text: str
    speaker: str | None
    problem: str | None


class LineDetails(NamedTuple):
    """The parts of a line that decide its row in a table."""

    speech: str
    speaker: str | None
    has_words: bool
    is_all_known: bool


class Alignment(list[Line]):
    """A list with a `Line` for each line of the transcript, in its order."""

    def __init__(self, lines: Iterable[Line], details: list[LineDetails], duration: float) -> None:
        super().__init__(lines)
        self.duration = duration  # of the recording, in seconds
        # This is a copy, since a caller may sort or shorten the list.
        self._lines = list(zip(self, details, strict=True))

    def rows(self, min_confidence: float = MIN_CONFIDENCE, keep: Collection[str] = ()) -> list[Row]:
        """Return a row for each line, with the reason if it is unfit to train on.

        Args:
            min_confidence: The confidence below which a line is doubtful.
            keep: Any of "unspelt" and "long", which then are no problem.
        """
        require(0 <= min_confidence <= 1, "min_confidence", min_confidence, "from 0 to 1")
        for allowed in keep:
            require_choice("keep", allowed, _KEEPABLE)
        rows = []
        for line, detail in self._lines:
            problem = _find_problem(line, detail, min_confidence, keep)
            rows.append(
                Row(line.start, line.end, line.confidence, detail.speech, detail.speaker, problem)
            )
        return rows

    def json(self, min_confidence: float = MIN_CONFIDENCE, keep: Collection[str] = ()) -> str:
        """Return every line as JSON, with its speaker and the problem that `rows` gives it.

        Args:
            min_confidence: The confidence below which a line is doubtful.
            keep: Any of "unspelt" and "long", which then are no problem.
        """
        segments = []
        for (line, _), row in zip(self._lines, self.rows(min_confidence, keep), strict=True):
            extra = {"speaker": row.speaker, "problem": row.problem, "words": as_json(line.words)}
            segments.append(line._asdict() | extra)
        return json.dumps({"segments": segments}, ensure_ascii=False) + "\n"

    def textgrid(self) -> str:
        """Return the lines that were found in Praat's format, with two tiers for each speaker."""
        tiers: dict[str, list[Interval]] = {}
        for line, detail in self._lines:
            if line.start is not None and line.end is not None:
                prefix = f"{detail.speaker} - " if detail.speaker else ""
                _add_interval(
                    tiers.setdefault(f"{prefix}lines", []), line.start, line.end, detail.speech
                )
                for word in line.words:
                    _add_interval(
                        tiers.setdefault(f"{prefix}words", []), word.start, word.end, word.text
                    )
        span = {"xmin": 0.0, "xmax": self.duration}
        described = [
            {"class": "IntervalTier", "name": name, "entries": intervals, **span}
            for name, intervals in (tiers or {"lines": [], "words": []}).items()
        ]
        grid = {"tiers": described, **span}
        return getTextgridAsStr(grid, "long_textgrid", includeBlankSpaces=True)


def _find_problem(
    line: Line, detail: LineDetails, min_confidence: float, keep: Collection[str]
) -> str | None:
    if line.start is None or line.end is None:
        return "missing" if detail.has_words else "empty"
    if not detail.is_all_known and "unspelt" not in keep:
        return "unspelt"
    if line.confidence < min_confidence:
        return "doubtful"
    if line.end - line.start > MAX_ROW_SECONDS and "long" not in keep:
        return "long"
    return None


def _add_interval(tier: list[Interval], start: float, end: float, label: str) -> None:
    """Add an interval, which Praat needs to have a length and to follow the last."""
    start = max(start, tier[-1].end) if tier else start
    if start < end:
        tier.append(Interval(start, end, label))
    elif tier:
        tier[-1] = tier[-1]._replace(label=f"{tier[-1].label} {label}")
