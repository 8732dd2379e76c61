"""A beam that takes one frame at a time, at most one token in each, and knows when each came."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from asr_core.decoding.candidates import Candidate, Emission, Weights
from asr_core.decoding.prefixes import TOKEN_BEAM, Prefix, Prefixes, log_add, ranked
from asr_core.tokenizer import BLANK, UNKNOWN

_MOST_LETTERS = 100  # in a script without spaces, a stream's one word would never end
Choices = list[tuple[int, float]]  # the blank and the likely tokens, with their log-probabilities


@dataclass(slots=True)
class Hypothesis:
    prefix: Prefix
    key: int  # a hash of all its tokens
    context: tuple[int, ...]  # the last of them
    score: float  # acoustic, summed over the alignments that the beam has held
    best: float  # that of the best of those alone
    emissions: tuple[Emission, ...]  # and when it has emitted each token
    held: int = BLANK  # in CTC, the last frame's token, which would be merged with a repeat

    @property
    def rank(self) -> float:
        return self.score + self.prefix.bias


class Beam:
    """Its `hypotheses` come best first. With `merges_repeats` the frames are CTC's."""

    def __init__(
        self,
        prefixes: Prefixes,
        size: int,
        weights: Weights,
        context: tuple[int, ...] = (),
        *,
        merges_repeats: bool = False,
    ) -> None:
        self._prefixes, self.size, self._weights = prefixes, size, weights
        self._merges_repeats = merges_repeats
        self.hypotheses = [Hypothesis(prefixes.empty(), 0, context, 0.0, 0.0, ())]
        self.frames = 0

    def advance(self, choices: Iterable[Choices]) -> None:
        """By one frame, given the choices of each hypothesis."""
        grown: dict[tuple[int, int], Hypothesis] = {}
        for old, own in zip(self.hypotheses, choices, strict=True):
            for new in filter(None, (self._after(old, *choice) for choice in own)):
                if rival := grown.get(key := (new.key, new.held)):
                    total = log_add(new.score, rival.score)
                    new = new if new.best > rival.best else rival
                    new.score = total
                grown[key] = new
        self._keep(heapq.nlargest(self.size, grown.values(), lambda each: each.rank))
        self.frames += 1

    def candidates(self) -> list[Candidate]:
        """If the audio ended here, best first. They lack what has been settled."""
        found = self._prefixes.candidates((x.prefix, x.score) for x in self.hypotheses)
        pairs = zip(found, self.hypotheses, strict=True)
        timed = [x._replace(emissions=own.emissions[: len(x.tokens)]) for x, own in pairs]
        return ranked(timed, self._weights)

    def settle(self, count: int) -> None:
        """Forget the best hypothesis's first tokens, and those that begin otherwise."""
        settled = self.hypotheses[0].prefix.tokens[:count]
        self._keep([x for x in self.hypotheses if x.prefix.tokens[:count] == settled])
        for each in self.hypotheses:
            each.prefix.letters = each.prefix.letters[-_MOST_LETTERS:]
            each.emissions, last = each.emissions[count:], each.prefix
            for _ in each.emissions:
                last = last.parent or last
            last.parent = None

    def _after(self, old: Hypothesis, token: int, log_prob: float) -> Hypothesis | None:
        scores = old.score + log_prob, old.best + log_prob
        held = token if self._merges_repeats else BLANK
        # A transducer's unknown token is dropped, as in sherpa-onnx.
        is_silent = not self._prefixes.surfaces[token] or (token == UNKNOWN and held == BLANK)
        if is_silent or token == old.held:
            return Hypothesis(old.prefix, old.key, old.context, *scores, old.emissions, held)
        if not (prefix := self._prefixes.child(old.prefix, token, self._weights)):
            return None
        key, context = hash((old.key, token)), (*old.context, token)[1:]
        emissions = (*old.emissions, Emission(self.frames, log_prob))
        return Hypothesis(prefix, key, context, *scores, emissions, held)

    def _keep(self, hypotheses: list[Hypothesis]) -> None:
        """What is left behind forgets its children, or a stream's tree would grow for ever."""
        for prefix in {x.prefix for x in self.hypotheses} - {x.prefix for x in hypotheses}:
            prefix.children.clear()
        self.hypotheses = hypotheses


def choices_of(log_probs: Tensor, most: int) -> list[Choices]:
    """(rows, vocabulary) -> for each row the blank, and up to `most` of the likeliest others."""
    best = log_probs.topk(min(most, log_probs.size(1)))
    rows = zip(
        log_probs[:, BLANK].tolist(), best.indices.tolist(), best.values.tolist(), strict=True
    )
    found = []
    for blank, tokens, values in rows:
        pairs, least = zip(tokens, values, strict=True), values[0] - TOKEN_BEAM
        found.append([(BLANK, blank), *((n, x) for n, x in pairs if x >= least and n != BLANK)])
    return found
