"""Hypotheses with the parts of their scores, and the weights of those parts."""

from collections.abc import Sequence
from typing import NamedTuple


class Weights(NamedTuple):
    """The weights of a score's parts, relative to the acoustic one and named as in `decode.*`."""

    lm_weight: float = 0.5
    word_bonus: float = 0.0
    attention_weight: float = 1.0
    ctc_weight: float = 0.5


class Emission(NamedTuple):
    """The encoder frame at which a token was emitted, and the token's log probability there."""

    frame: int
    log_prob: float
    frames: int = 1  # how long the token lasts, if the search knows that


class Candidate(NamedTuple):
    """An entry of an n-best list, with the unweighted parts of its score as natural logarithms.

    Attributes:
        text: The hypothesis.
        acoustic: Its log probability, with the bonus for hotwords.
        lm: The language model's score.
        words: The number of its words, for `decode.word_bonus`.
        attention: The attention decoder's score.
        tokens: Its tokens.
        emissions: An `Emission` for each token, or none if the search does not know them.
        ctc: CTC's score for a transducer's candidate.
    """

    text: str
    acoustic: float
    lm: float = 0.0
    words: int = 0
    attention: float = 0.0
    tokens: tuple[int, ...] = ()
    emissions: tuple[Emission, ...] = ()
    ctc: float = 0.0

    @property
    def parts(self) -> tuple[float, ...]:
        """The acoustic score, and then the other parts in the order of `Weights`."""
        return self.acoustic, self.lm, self.words, self.attention, self.ctc

    def total(self, weights: Weights) -> float:
        """Return the score under `weights`."""
        return sum(w * part for w, part in zip((1, *weights), self.parts, strict=True))


NO_WORDS = Candidate("", 0.0)
"""Stands for an utterance of which the search has no hypothesis."""


def best_candidate(candidates: Sequence[Candidate], weights: Weights) -> Candidate:
    """Return the best of `candidates` under `weights`, or an empty one if there are none."""
    return max(candidates, key=lambda each: each.total(weights), default=NO_WORDS)


def best_text(candidates: Sequence[Candidate], weights: Weights) -> str:
    """Return the text of the best of `candidates` under `weights`."""
    return best_candidate(candidates, weights).text
