"""Alignments, and the errors in them."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from asr_core.scoring.rates import WER, Rate

Alignment = list[tuple[str, str]]  # (said, heard); one of them is "" where a word is missing


class Transcript(NamedTuple):
    id: str
    reference: str
    hypothesis: str
    problem: str | None = None  # why it could not be decoded; its words then count as deleted
    speaker: str | None = None


@dataclass
class Score:
    """`words` are the units of whichever rate the alignments are by."""

    utterances: int = 0
    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    undecoded: int = 0

    def add(self, transcript: Transcript, alignment: Alignment) -> None:
        self.utterances += 1
        self.undecoded += transcript.problem is not None
        for said, heard in alignment:
            self.words += bool(said)
            self.insertions += not said
            self.deletions += not heard
            self.substitutions += bool(said and heard and said != heard)

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float:
        return 100 * self.errors / max(1, self.words)

    def as_dict(self, rate: Rate = WER) -> dict[str, float]:
        return {rate.name: self.wer, "errors": self.errors, **asdict(self)}

    def describe(self, rate: Rate = WER) -> str:
        undecoded = f"; {self.undecoded} utterances have no hypothesis" if self.undecoded else ""
        return (
            f"{rate.label} {self.wer:.2f} % ({self.errors} errors in {self.words} {rate.units}: "
            f"{self.substitutions} substituted, {self.deletions} deleted, "
            f"{self.insertions} inserted{undecoded})"
        )


def score(transcripts: Iterable[Transcript], rate: Rate = WER) -> Score:
    total = Score()
    for transcript in transcripts:
        total.add(transcript, align(transcript.reference, transcript.hypothesis, rate))
    return total


def character_errors(transcript: Transcript, rate: Rate) -> tuple[int, int]:
    """The errors and the characters. Spaces count only in a text that is scored by words."""
    said, heard = transcript.reference, transcript.hypothesis
    if rate != WER:
        said, heard = said.replace(" ", ""), heard.replace(" ", "")
    return Levenshtein.distance(said, heard), len(said)


def character_error_rate(transcripts: Sequence[Transcript], rate: Rate = WER) -> float:
    counts = [character_errors(each, rate) for each in transcripts]
    return 100 * sum(errors for errors, _ in counts) / max(1, sum(size for _, size in counts))


def count_errors(reference: str, hypothesis: str, rate: Rate = WER) -> int:
    return sum(said != heard for said, heard in align(reference, hypothesis, rate))


def align(reference: str, hypothesis: str, rate: Rate = WER) -> Alignment:
    """One with the fewest errors, found in memory that grows with the words, not their square."""
    said, heard, ids = rate.split(reference), rate.split(hypothesis), dict[str, int]()
    numbered = ([ids.setdefault(word, len(ids)) for word in words] for words in (said, heard))
    alignment: Alignment = []
    for span in Levenshtein.opcodes(*numbered):
        sides = said[span.src_start : span.src_end], heard[span.dest_start : span.dest_end]
        alignment += zip_longest(*sides, fillvalue="")
    return alignment


def alignments(transcripts: Iterable[Transcript], rate: Rate = WER) -> Iterator[str]:
    """For each utterance with an error, its reference above its hypothesis, word under word."""
    for transcript in transcripts:
        pairs = align(transcript.reference, transcript.hypothesis, rate)
        if all(said == heard for said, heard in pairs) and not transcript.problem:
            continue
        columns = []
        for pair in pairs:
            words = [word or "***" for word in pair]
            width = max(3, *map(_width, words))
            columns.append([word + " " * (width - _width(word)) for word in words])
        said, heard = (" ".join(column[row] for column in columns).rstrip() for row in (0, 1))
        problem = f" (not decoded: {transcript.problem})" if transcript.problem else ""
        yield f"{transcript.id}{problem}\n  ref: {said}\n  hyp: {heard}\n"


def _width(word: str) -> int:
    """In a terminal's columns."""
    spacing = [each for each in word if unicodedata.category(each) != "Mn"]
    return len(spacing) + sum(unicodedata.east_asian_width(each) in "WF" for each in spacing)
