"""A frame-synchronous beam that emits at most one token a frame, and records when it does."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from asr_core.decoding.candidates import Candidate, Emission, Weights
from asr_core.decoding.prefixes import TOKEN_BEAM, Prefix, Prefixes, log_add, rank_candidates
from asr_core.tokenizer import BLANK, UNKNOWN

_MAX_LETTERS = 100  # In a script without spaces, a stream's one word would never end.
Choices = list[tuple[int, float]]  # the blank and the likely tokens, with their log-probabilities


@dataclass(slots=True)
class Hypothesis:
    """An entry of a beam: a token sequence, with its acoustic scores and the tokens' frames."""

    prefix: Prefix
    key: int  # a hash of all its tokens
    context: tuple[int, ...]  # its last tokens, which the transducer's decoder reads
    score: float  # acoustic, summed over the alignments that the beam has held
    best: float  # the score of the best of those alignments
    emissions: tuple[Emission, ...]  # when that alignment has emitted each token
    last_token: int = BLANK  # in CTC, the last frame's token, which would be merged with a repeat

    @property
    def rank(self) -> float:
        """The score by which the beam is pruned, with the language model and hotwords."""
        return self.score + self.prefix.bias


class Beam:
    """The state of one utterance's or stream's beam search. Its `hypotheses` come best first.

    Args:
        prefixes: Extends token sequences, and scores their words.
        size: The number of hypotheses to keep.
        weights: The weights of the language model and of the word bonus.
        context: What a transducer's decoder reads before the first token.
        merges_repeats: True for CTC's frames, in which a repeated token counts once.
    """

    def __init__(
        self,
        prefixes: Prefixes,
        size: int,
        weights: Weights,
        context: tuple[int, ...] = (),
        *,
        merges_repeats: bool = False,
    ) -> None:
        self._prefixes = prefixes
        self.size = size
        self._weights = weights
        self._merges_repeats = merges_repeats
        self.hypotheses = [Hypothesis(prefixes.empty(), 0, context, 0.0, 0.0, ())]
        self.frames = 0

    def advance(self, choices: Iterable[Choices]) -> None:
        """Consume one frame, given the `choices` of each hypothesis in turn."""
        grown: dict[tuple[int, int], Hypothesis] = {}
        for old, old_choices in zip(self.hypotheses, choices, strict=True):
            for token, log_prob in old_choices:
                new = self._extend(old, token, log_prob)
                if new is None:
                    continue
                key = (new.key, new.last_token)
                same = grown.get(key)
                if same:
                    total = log_add(new.score, same.score)
                    new = new if new.best > same.best else same
                    new.score = total
                grown[key] = new
        self._replace_hypotheses(heapq.nlargest(self.size, grown.values(), lambda each: each.rank))
        self.frames += 1

    def candidates(self) -> list[Candidate]:
        """Return the results if the audio ended here, best first, without the settled tokens."""
        found = self._prefixes.candidates((x.prefix, x.score) for x in self.hypotheses)
        timed = [
            candidate._replace(emissions=hypothesis.emissions[: len(candidate.tokens)])
            for candidate, hypothesis in zip(found, self.hypotheses, strict=True)
        ]
        return rank_candidates(timed, self._weights)

    def settle(self, count: int) -> None:
        """Make the first `count` tokens of the best hypothesis final, and forget them.

        Hypotheses that begin otherwise are dropped.
        """
        settled = self.hypotheses[0].prefix.tokens[:count]
        self._replace_hypotheses([x for x in self.hypotheses if x.prefix.tokens[:count] == settled])
        for each in self.hypotheses:
            each.prefix.letters = each.prefix.letters[-_MAX_LETTERS:]
            each.emissions = each.emissions[count:]
            last = each.prefix
            for _ in each.emissions:
                last = last.parent or last
            last.parent = None

    def _extend(self, old: Hypothesis, token: int, log_prob: float) -> Hypothesis | None:
        score = old.score + log_prob
        best = old.best + log_prob
        last_token = token if self._merges_repeats else BLANK
        # A transducer's unknown token is dropped, as in sherpa-onnx.
        is_silent = not self._prefixes.surfaces[token] or (token == UNKNOWN and last_token == BLANK)
        if is_silent or token == old.last_token:
            return Hypothesis(
                old.prefix, old.key, old.context, score, best, old.emissions, last_token
            )
        prefix = self._prefixes.child(old.prefix, token, self._weights)
        if prefix is None:
            return None
        key = hash((old.key, token))
        context = (*old.context, token)[1:]
        emissions = (*old.emissions, Emission(self.frames, log_prob))
        return Hypothesis(prefix, key, context, score, best, emissions, last_token)

    def _replace_hypotheses(self, hypotheses: list[Hypothesis]) -> None:
        """Clear the children of the prefixes that leave, or a stream's tree would grow for ever."""
        for prefix in {x.prefix for x in self.hypotheses} - {x.prefix for x in hypotheses}:
            prefix.children.clear()
        self.hypotheses = hypotheses


def select_choices(log_probs: Tensor, max_tokens: int) -> list[Choices]:
    """Return for each row of `log_probs` (rows, vocabulary) the tokens that are worth trying.

    Those are the blank, and up to `max_tokens` of the likeliest others.
    """
    best = log_probs.topk(min(max_tokens, log_probs.size(1)))
    # All comes to the host in one piece, since each copy waits for a GPU.
    parts = [log_probs[:, BLANK, None], best.indices, best.values]
    table = torch.cat([each.double() for each in parts], 1).cpu()
    blanks, indices, scores = table.split([each.size(1) for each in parts], 1)
    rows = zip(blanks[:, 0].tolist(), indices.long().tolist(), scores.tolist(), strict=True)
    found = []
    for blank, tokens, values in rows:
        pairs = zip(tokens, values, strict=True)
        threshold = values[0] - TOKEN_BEAM
        likely = [(token, x) for token, x in pairs if x >= threshold and token != BLANK]
        found.append([(BLANK, blank), *likely])
    return found
