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
from asr_core.scoring.wording import from_text

# Pairs of a reference's unit and a hypothesis's. One of the two is "" where a unit is missing.
Alignment = list[tuple[str, str]]
_MAX_CELLS_WITHOUT_A_BAND = 4_000_000


class Transcript(NamedTuple):
    """An utterance's reference and one system's hypothesis, both normalised.

    Attributes:
        problem: The reason why it could not be decoded, if so. Its words then count as deleted.
        alignment: The alignment that has chosen the two texts, where there were alternatives or
            optional words.
    """

    id: str
    reference: str
    hypothesis: str
    problem: str | None = None
    speaker: str | None = None
    alignment: Alignment | None = None

    def align(self, rate: Rate = WER) -> Alignment:
        """Return the alignment that chose the texts, or else make one by `rate`."""
        if self.alignment is not None:
            return self.alignment
        return align(self.reference, self.hypothesis, rate)


@dataclass
class Score:
    """The error counts of a set. Its `words` are the units of the rate that it is aligned by."""

    utterances: int = 0
    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    undecoded: int = 0

    def add(self, transcript: Transcript, alignment: Alignment) -> None:
        """Count `transcript` and the errors in its `alignment`."""
        self.utterances += 1
        if transcript.problem is not None:
            self.undecoded += 1
        for ref, hyp in alignment:
            if not ref:
                self.insertions += 1
                continue
            self.words += 1
            if not hyp:
                self.deletions += 1
            elif ref != hyp:
                self.substitutions += 1

    @property
    def correct(self) -> int:
        """The number of the references' units that were recognised."""
        return self.words - self.substitutions - self.deletions

    @property
    def errors(self) -> int:
        """The sum of substitutions, deletions and insertions."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float:
        """The error rate in per cent."""
        return 100 * self.errors / max(1, self.words)

    def as_dict(self, rate: Rate = WER) -> dict[str, float]:
        """Return the counts, and the error rate under the name of `rate`."""
        return {rate.name: self.wer, "errors": self.errors, **asdict(self)}

    def describe(self, rate: Rate = WER) -> str:
        """Return the figures in one line, with the label and the units of `rate`."""
        undecoded = f"; {self.undecoded} utterances have no hypothesis" if self.undecoded else ""
        return (
            f"{rate.label} {self.wer:.2f} % ({self.errors} errors in {self.words} {rate.units}: "
            f"{self.substitutions} substituted, {self.deletions} deleted, "
            f"{self.insertions} inserted{undecoded})"
        )


def score(transcripts: Iterable[Transcript], rate: Rate = WER) -> Score:
    """Align `transcripts` in the units of `rate`, and add up their errors."""
    total = Score()
    for transcript in transcripts:
        total.add(transcript, transcript.align(rate))
    return total


def character_errors(transcript: Transcript, rate: Rate) -> tuple[int, int]:
    """Return the character edit distance of `transcript`, and the length of its reference.

    Spaces count only if `rate` is by words.
    """
    ref = transcript.reference
    hyp = transcript.hypothesis
    if rate != WER:
        ref = ref.replace(" ", "")
        hyp = hyp.replace(" ", "")
    return Levenshtein.distance(ref, hyp), len(ref)


def character_error_rate(transcripts: Sequence[Transcript], rate: Rate = WER) -> float:
    """Return the CER of `transcripts` in per cent. Spaces count only if `rate` is by words."""
    counts = [character_errors(each, rate) for each in transcripts]
    return 100 * sum(errors for errors, _ in counts) / max(1, sum(size for _, size in counts))


def count_errors(reference: str, hypothesis: str, rate: Rate = WER) -> int:
    """Return the edit distance of `reference` and `hypothesis` in the units of `rate`.

    This is quicker than `align`, which in rare cases has an error or two more.
    """
    return Levenshtein.distance(*_number_words(rate.split(reference), rate.split(hypothesis)))


def align(reference: str, hypothesis: str, rate: Rate = WER) -> Alignment:
    """Align `reference` and `hypothesis` in the units of `rate`, with the counts of sclite."""
    alignment = _try_fast_alignment(rate.split(reference), rate.split(hypothesis))
    if alignment is not None:
        return alignment

    def tokenize(text: str) -> list[Token]:
        return [Token(unit) for unit in rate.split(text)]

    path = best_path(
        Network(from_text(reference), tokenize), Network(from_text(hypothesis), tokenize)
    )
    return [(ref.text, hyp.text) for ref, hyp in path]


def _try_fast_alignment(ref: list[str], hyp: list[str]) -> Alignment | None:
    """Return a Levenshtein alignment, if all that are cheapest for sclite have its counts.

    This holds for nearly all utterances, and is far quicker than `best_path`. Of equally cheap
    alignments, the one with the fewest errors has the most substitutions. If it stays the cheapest
    when they cost a trifle more, it also has the fewest, so no tie can change the counts.
    """
    if len(ref) * len(hyp) > _MAX_CELLS_WITHOUT_A_BAND:
        return None
    numbered = _number_words(ref, hyp)
    alignment: Alignment = []
    for span in Levenshtein.opcodes(*numbered):
        ref_units = ref[span.src_start : span.src_end]
        hyp_units = hyp[span.dest_start : span.dest_end]
        alignment += zip_longest(ref_units, hyp_units, fillvalue="")
    scale = len(ref) + 1
    gap = GAP_COST * scale
    substitution = SUBSTITUTION_COST * scale + 1
    cost = sum(substitution if all(pair) else gap for pair in alignment if pair[0] != pair[1])
    min_cost = Levenshtein.distance(*numbered, weights=(gap, gap, substitution))
    return alignment if cost == min_cost else None


def _number_words(*texts: list[str]) -> list[list[int]]:
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(word, len(numbers)) for word in words] for words in texts]


def format_alignments(transcripts: Iterable[Transcript], rate: Rate = WER) -> Iterator[str]:
    """Yield a listing for each of `transcripts` that has an error in the units of `rate`.

    It shows the reference above the hypothesis, word under word.
    """
    for transcript in transcripts:
        pairs = transcript.align(rate)
        if all(ref == hyp for ref, hyp in pairs) and not transcript.problem:
            continue
        columns = []
        for pair in pairs:
            words = [word or "***" for word in pair]
            width = max(3, *map(_display_width, words))
            columns.append([word + " " * (width - _display_width(word)) for word in words])
        ref = " ".join(upper for upper, _ in columns).rstrip()
        hyp = " ".join(lower for _, lower in columns).rstrip()
        problem = f" (not decoded: {transcript.problem})" if transcript.problem else ""
        yield f"{transcript.id}{problem}\n  ref: {ref}\n  hyp: {hyp}\n"


def _display_width(word: str) -> int:
    """Return the number of a terminal's columns that the word takes."""
    spacing = [each for each in word if unicodedata.category(each) != "Mn"]
    return len(spacing) + sum(unicodedata.east_asian_width(each) in "WF" for each in spacing)
