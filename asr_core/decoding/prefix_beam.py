"""CTC prefix beam search: each token sequence is scored by the sum over its alignments."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import NO_MATCH, Hotwords, Match
from asr_core.lm.words import History, WordModel
from asr_core.text.scripts import set_apart
from asr_core.tokenizer import BLANK, WORD_START, Tokenizer

_NEVER = -math.inf
_TOKEN_BEAM = 14.0  # tokens that are so much less likely than a frame's best are not tried
_Frame = tuple[float, list[tuple[int, float]]]  # the blank's score; likely tokens, with theirs


@dataclass(eq=False, slots=True)
class _Prefix:
    """A token sequence, as whole words and the letters of one more."""

    parent: "_Prefix | None"
    token: int
    letters: str
    history: History
    lm: float = 0.0  # of the whole words
    words: int = 0
    match: Match = NO_MATCH  # of hotwords
    bias: float = 0.0  # what pruning adds to the acoustic score
    children: dict[int, "_Prefix | None"] = field(default_factory=dict)

    @property
    def tokens(self) -> tuple[int, ...]:
        tokens, prefix = [], self
        while prefix.parent:
            tokens.append(prefix.token)
            prefix = prefix.parent
        return tuple(reversed(tokens))


class PrefixBeamSearch:
    def __init__(
        self, tokenizer: Tokenizer, words: WordModel, beam: int, hotwords: Hotwords | None = None
    ) -> None:
        self._tokenizer, self._words, self._beam = tokenizer, words, beam
        self._hotwords = hotwords
        self._surfaces = tokenizer.surfaces
        if words.is_by_characters:
            self._surfaces = [set_apart(each, WORD_START) for each in self._surfaces]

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
        beam = {_Prefix(None, BLANK, "", self._words.start): [0.0, _NEVER]}
        for blank, tokens in frames:
            grown: dict[_Prefix, list[float]] = defaultdict(lambda: [_NEVER, _NEVER])
            for prefix, (in_blank, in_token) in beam.items():
                either = _add(in_blank, in_token)
                grown[prefix][0] = either + blank
                for token, log_prob in tokens:
                    repeats = token == prefix.token
                    if repeats:
                        grown[prefix][1] = _add(grown[prefix][1], in_token + log_prob)
                    if token not in prefix.children:
                        prefix.children[token] = self._extend(prefix, token, weights)
                    before = in_blank if repeats else either
                    if (child := prefix.children[token]) and before > _NEVER:
                        grown[child][1] = _add(grown[child][1], before + log_prob)
            best = heapq.nlargest(self._beam, grown.items(), lambda x: _add(*x[1]) + x[0].bias)
            beam = dict(best)
        ended = [self._end(prefix, _add(*scores)) for prefix, scores in beam.items()]
        allowed = [each for each in ended if each.lm > _NEVER]
        if not allowed:  # the audio stops inside a word of the lexicon, so that word is left out
            allowed = [self._end(_last_whole(p), _add(*scores)) for p, scores in beam.items()]
        return sorted(allowed, key=lambda each: each.total(weights), reverse=True)

    def _likely_tokens(self, blanks: Tensor, values: Tensor, tokens: Tensor) -> Iterator[_Frame]:
        for blank, best, names in zip(
            blanks.tolist(), values.tolist(), tokens.tolist(), strict=True
        ):
            pairs, least = zip(names, best, strict=True), best[0] - _TOKEN_BEAM
            yield blank, [(n, value) for n, value in pairs if value >= least and self._surfaces[n]]

    def _extend(self, parent: _Prefix, token: int, weights: Weights) -> _Prefix | None:
        """None if the lexicon rules it out."""
        *whole, letters = (parent.letters + self._surfaces[token]).split(WORD_START)
        child = _Prefix(parent, token, letters, parent.history, parent.lm, parent.words)
        for word in filter(None, whole):
            log_prob, child.history = self._words.score(child.history, word)
            child.lm, child.words = child.lm + log_prob, child.words + 1
        if (lm := child.lm + self._words.outlook(letters)) == _NEVER:
            return None
        child.bias = weights.lm_weight * lm + weights.word_bonus * (child.words + bool(letters))
        if self._hotwords:
            child.match = self._hotwords.advance(parent.match, token)
            child.bias += self._hotwords.outlook(child.match)
        return child

    def _end(self, prefix: _Prefix, acoustic: float) -> Candidate:
        last, history, tokens = 0.0, prefix.history, prefix.tokens
        if prefix.letters:
            last, history = self._words.score(history, prefix.letters)
        lm = prefix.lm + last + self._words.score_end(history)
        words = prefix.words + bool(prefix.letters)
        if self._hotwords:
            acoustic += self._hotwords.bonus(prefix.match)
        return Candidate(self._tokenizer.decode(tokens), acoustic, lm, words, tokens=tokens)


def _last_whole(prefix: _Prefix) -> _Prefix:
    words = prefix.words
    while prefix.parent and prefix.letters and prefix.words == words:
        prefix = prefix.parent
    return prefix


def _add(a: float, b: float) -> float:
    """log(exp(a) + exp(b))."""
    if a < b:
        a, b = b, a
    return a if b == _NEVER else a + math.log1p(math.exp(b - a))
