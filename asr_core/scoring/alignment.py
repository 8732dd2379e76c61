"""Alignments, and the errors in them."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from asr_core.scoring.best_path import best_path
from asr_core.scoring.network import GAP_COST, SUBSTITUTION_COST, Network, Token
from asr_core.scoring.rates import WER, Rate
from asr_core.scoring.wording import plain

Alignment = list[tuple[str, str]]  # (said, heard); one of them is "" where a word is missing
_MOST_CELLS_WITHOUT_A_BAND = 4_000_000


class Transcript(NamedTuple):
    id: str
    reference: str
    hypothesis: str
    problem: str | None = None  # why it could not be decoded; its words then count as deleted
    speaker: str | None = None
    # Where there were alternatives or optional words, this alignment has chosen the two texts.
    alignment: Alignment | None = None

    def align(self, rate: Rate = WER) -> Alignment:
        """Return the alignment that chose the texts, or else make one by `rate`."""
        if self.alignment is not None:
            return self.alignment
        return align(self.reference, self.hypothesis, rate)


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
    def correct(self) -> int:
        return self.words - self.substitutions - self.deletions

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
        total.add(transcript, transcript.align(rate))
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
    """Return the edit distance, which is quick. Rarely, `align` has an error or two more."""
    return Levenshtein.distance(*_numbered(rate.split(reference), rate.split(hypothesis)))


def align(reference: str, hypothesis: str, rate: Rate = WER) -> Alignment:
    """Return an alignment with the counts that sclite gives."""
    alignment = _undisputed_alignment(rate.split(reference), rate.split(hypothesis))
    if alignment is not None:
        return alignment
    sides = (plain(reference), plain(hypothesis))
    networks = (Network(side, lambda text: map(Token, rate.split(text))) for side in sides)
    return [(said.text, heard.text) for said, heard in best_path(*networks)]


def _undisputed_alignment(said: list[str], heard: list[str]) -> Alignment | None:
    """Return one with the fewest errors, if all that are cheapest for sclite have its counts.

    This holds for nearly all utterances, and is far quicker than `best_path`. Of equally cheap
    alignments, the one with the fewest errors has the most substitutions. If it stays the cheapest
    when they cost a trifle more, it also has the fewest, so no tie can change the counts.
    """
    if len(said) * len(heard) > _MOST_CELLS_WITHOUT_A_BAND:
        return None
    numbered = _numbered(said, heard)
    alignment: Alignment = []
    for span in Levenshtein.opcodes(*numbered):
        sides = said[span.src_start : span.src_end], heard[span.dest_start : span.dest_end]
        alignment += zip_longest(*sides, fillvalue="")
    scale = len(said) + 1
    gap = GAP_COST * scale
    substitution = SUBSTITUTION_COST * scale + 1
    cost = sum(substitution if all(pair) else gap for pair in alignment if pair[0] != pair[1])
    least = Levenshtein.distance(*numbered, weights=(gap, gap, substitution))
    return alignment if cost == least else None


def _numbered(*texts: list[str]) -> list[list[int]]:
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(word, len(numbers)) for word in words] for words in texts]


def alignments(transcripts: Iterable[Transcript], rate: Rate = WER) -> Iterator[str]:
    """For each utterance with an error, its reference above its hypothesis, word under word."""
    for transcript in transcripts:
        pairs = transcript.align(rate)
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
