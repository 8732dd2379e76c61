"""CTC prefix beam search: each token sequence is scored by the sum over its alignments."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.prefixes import (
    LOG_ZERO,
    TOKEN_BEAM,
    Prefix,
    Prefixes,
    log_add,
    rank_candidates,
)
from asr_core.lm.words import WordModel
from asr_core.tokenizer import BLANK, Tokenizer

_Frame = tuple[float, list[tuple[int, float]]]  # the blank's score; likely tokens, with theirs


class PrefixBeamSearch:
    """CTC prefix beam search, with shallow fusion of a word-level language model.

    Args:
        tokenizer: The acoustic model's tokenizer.
        words: Scores the words, and says which are allowed.
        beam: The number of prefixes to keep after each frame.
        hotwords: The phrases to favour.
    """

    def __init__(
        self, tokenizer: Tokenizer, words: WordModel, beam: int, hotwords: Hotwords | None = None
    ) -> None:
        self._prefixes = Prefixes(tokenizer, words, hotwords)
        self._beam = beam

    def __call__(
        self, log_probs: Tensor, lengths: list[int], weights: Weights
    ) -> Iterator[list[Candidate]]:
        """Yield up to `beam` candidates for each utterance, best first; none if it has a NaN.

        `log_probs` is (batch, frames, vocabulary). Only each frame's likeliest tokens leave the
        device, and for the whole batch at once.
        """
        best = log_probs.topk(min(self._beam + 1, log_probs.size(-1)))
        tables = [each.cpu() for each in (log_probs[..., BLANK], best.values, best.indices)]
        for row, length in enumerate(lengths):
            blanks, values, tokens = (table[row, :length] for table in tables)
            if values.isnan().any():  # To `topk`, a NaN is the largest value.
                yield []
            else:
                yield self._search(self._likely_tokens(blanks, values, tokens), weights)

    def _search(self, frames: Iterator[_Frame], weights: Weights) -> list[Candidate]:
        # Each prefix has two scores: of the alignments that end in a blank, and in its token.
        beam = {self._prefixes.empty(): [0.0, LOG_ZERO]}
        for blank, tokens in frames:
            grown: dict[Prefix, list[float]] = defaultdict(lambda: [LOG_ZERO, LOG_ZERO])
            for prefix, (in_blank, in_token) in beam.items():
                either = log_add(in_blank, in_token)
                grown[prefix][0] = either + blank
                for token, log_prob in tokens:
                    repeats = token == prefix.token
                    if repeats:
                        grown[prefix][1] = log_add(grown[prefix][1], in_token + log_prob)
                    before = in_blank if repeats else either
                    child = self._prefixes.child(prefix, token, weights)
                    if child and before > LOG_ZERO:
                        grown[child][1] = log_add(grown[child][1], before + log_prob)
            best = heapq.nlargest(self._beam, grown.items(), lambda x: log_add(*x[1]) + x[0].bias)
            beam = dict(best)
        scored = ((prefix, log_add(*scores)) for prefix, scores in beam.items())
        return rank_candidates(self._prefixes.candidates(scored), weights)

    def _likely_tokens(self, blanks: Tensor, values: Tensor, tokens: Tensor) -> Iterator[_Frame]:
        surfaces = self._prefixes.surfaces
        frames = zip(blanks.tolist(), tokens.tolist(), values.tolist(), strict=True)
        for blank, top_tokens, top_values in frames:
            threshold = top_values[0] - TOKEN_BEAM
            pairs = zip(top_tokens, top_values, strict=True)
            yield blank, [(token, x) for token, x in pairs if x >= threshold and surfaces[token]]
