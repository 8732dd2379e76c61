"""Word error rates."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

import kaldialign

_GAP = " "  # no word can be this


class Transcript(NamedTuple):
    id: str
    reference: str
    hypothesis: str
    problem: str | None = None  # why it could not be decoded; its words then count as deleted


@dataclass
class Score:
    utterances: int = 0
    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    undecoded: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float:
        return 100 * self.errors / max(1, self.words)

    def as_dict(self) -> dict[str, float]:
        return {"wer": self.wer, "errors": self.errors, **asdict(self)}

    def __str__(self) -> str:
        undecoded = f"; {self.undecoded} utterances could not be decoded" * bool(self.undecoded)
        return (
            f"WER {self.wer:.2f} % ({self.errors} errors in {self.words} words: "
            f"{self.substitutions} substituted, {self.deletions} deleted, "
            f"{self.insertions} inserted{undecoded})"
        )


def score(transcripts: Iterable[Transcript]) -> Score:
    total = Score()
    for transcript in transcripts:
        total.utterances += 1
        total.undecoded += transcript.problem is not None
        for said, heard in _align(transcript):
            total.words += said != _GAP
            total.insertions += said == _GAP
            total.deletions += heard == _GAP
            total.substitutions += said != heard and _GAP not in (said, heard)
    return total


def alignments(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """For each utterance with an error, its reference above its hypothesis, word under word."""
    for transcript in transcripts:
        if transcript.reference == transcript.hypothesis and not transcript.problem:
            continue
        columns = [
            [("***" if word == _GAP else word).ljust(max(3, *map(len, pair))) for word in pair]
            for pair in _align(transcript)
        ]
        said, heard = (" ".join(column[row] for column in columns).rstrip() for row in (0, 1))
        problem = f" (not decoded: {transcript.problem})" if transcript.problem else ""
        yield f"{transcript.id}{problem}\n  ref: {said}\n  hyp: {heard}\n"


def _align(transcript: Transcript) -> list[tuple[str, str]]:
    said, heard = transcript.reference.split(), transcript.hypothesis.split()
    return list(kaldialign.align(said, heard, _GAP)) if said or heard else []
