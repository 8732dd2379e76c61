"""CTC prefix beam search: each token sequence is scored by the sum over its alignments."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.prefixes import NEVER, TOKEN_BEAM, Prefix, Prefixes, log_add, ranked
from asr_core.lm.words import WordModel
from asr_core.tokenizer import BLANK, Tokenizer

_Frame = tuple[float, list[tuple[int, float]]]  # the blank's score; likely tokens, with theirs


class PrefixBeamSearch:
    def __init__(
        self, tokenizer: Tokenizer, words: WordModel, beam: int, hotwords: Hotwords | None = None
    ) -> None:
        self._prefixes, self._beam = Prefixes(tokenizer, words, hotwords), beam

    def __call__(
        self, log_probs: Tensor, lengths: list[int], weights: Weights
    ) -> Iterator[list[Candidate]]:
        """(batch, frames, vocabulary) -> up to `beam` candidates for each utterance, best first.

        Only each frame's likeliest tokens leave the device, and for the whole batch at once.
        """
        best = log_probs.topk(min(self._beam + 1, log_probs.size(-1)))
        tables = [each.cpu() for each in (log_probs[..., BLANK], best.values, best.indices)]
        for row, length in enumerate(lengths):
            blanks, values, tokens = (table[row, :length] for table in tables)
            if values.isnan().any():  # to `topk` a NaN is the largest value
                yield []
            else:
                yield self._search(self._likely_tokens(blanks, values, tokens), weights)

    def _search(self, frames: Iterator[_Frame], weights: Weights) -> list[Candidate]:
        # For each prefix, its alignments that end in a blank, and those that end in its token.
        beam = {self._prefixes.empty(): [0.0, NEVER]}
        for blank, tokens in frames:
            grown: dict[Prefix, list[float]] = defaultdict(lambda: [NEVER, NEVER])
            for prefix, (in_blank, in_token) in beam.items():
                either = log_add(in_blank, in_token)
                grown[prefix][0] = either + blank
                for token, log_prob in tokens:
                    repeats = token == prefix.token
                    if repeats:
                        grown[prefix][1] = log_add(grown[prefix][1], in_token + log_prob)
                    before = in_blank if repeats else either
                    if (child := self._prefixes.child(prefix, token, weights)) and before > NEVER:
                        grown[child][1] = log_add(grown[child][1], before + log_prob)
            best = heapq.nlargest(self._beam, grown.items(), lambda x: log_add(*x[1]) + x[0].bias)
            beam = dict(best)
        scored = ((prefix, log_add(*scores)) for prefix, scores in beam.items())
        return ranked(self._prefixes.candidates(scored), weights)

    def _likely_tokens(self, blanks: Tensor, values: Tensor, tokens: Tensor) -> Iterator[_Frame]:
        surfaces = self._prefixes.surfaces
        for blank, best, names in zip(
            blanks.tolist(), values.tolist(), tokens.tolist(), strict=True
        ):
            pairs, least = zip(names, best, strict=True), best[0] - TOKEN_BEAM
            yield blank, [(n, value) for n, value in pairs if value >= least and surfaces[n]]
