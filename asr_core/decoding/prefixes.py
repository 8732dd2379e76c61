"""Token sequences as a beam search grows them: their words, and what those add to a score."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import NO_MATCH, Hotwords, Match
from asr_core.lm.words import History, WordModel
from asr_core.text.scripts import set_apart
from asr_core.tokenizer import BLANK, WORD_START, Tokenizer

NEVER = -math.inf
TOKEN_BEAM = 14.0  # tokens that are so much less likely than a frame's best are not tried


@dataclass(eq=False, slots=True)
class Prefix:
    """A token sequence, as whole words and the letters of one more."""

    parent: "Prefix | None"
    token: int
    letters: str
    history: History
    lm: float = 0.0  # of the whole words
    words: int = 0
    match: Match = NO_MATCH  # of hotwords
    bias: float = 0.0  # what pruning adds to the acoustic score
    children: dict[int, "Prefix | None"] = field(default_factory=dict)

    @property
    def tokens(self) -> tuple[int, ...]:
        tokens, prefix = [], self
        while prefix.parent:
            tokens.append(prefix.token)
            prefix = prefix.parent
        return tuple(reversed(tokens))


class Prefixes:
    def __init__(self, tokenizer: Tokenizer, words: WordModel, hotwords: Hotwords | None) -> None:
        self._tokenizer, self._words, self._hotwords = tokenizer, words, hotwords
        self.surfaces = tokenizer.surfaces
        if words.is_by_characters:
            self.surfaces = [set_apart(each, WORD_START) for each in self.surfaces]

    def empty(self) -> Prefix:
        return Prefix(None, BLANK, "", self._words.start)

    def child(self, parent: Prefix, token: int, weights: Weights) -> Prefix | None:
        """None if the lexicon rules it out."""
        if token not in parent.children:
            parent.children[token] = self._extend(parent, token, weights)
        return parent.children[token]

    def candidates(self, scored: Iterable[tuple[Prefix, float]]) -> list[Candidate]:
        """One for each prefix and its acoustic score. If it may not end here, its `lm` is -inf.

        If none may, the audio stops inside a word of the lexicon, and that word is left out.
        """
        scored = list(scored)
        ended = [self._end(prefix, acoustic) for prefix, acoustic in scored]
        if any(each.lm > NEVER for each in ended):
            return ended
        return [self._end(_last_whole(prefix), acoustic) for prefix, acoustic in scored]

    def _extend(self, parent: Prefix, token: int, weights: Weights) -> Prefix | None:
        *whole, letters = (parent.letters + self.surfaces[token]).split(WORD_START)
        child = Prefix(parent, token, letters, parent.history, parent.lm, parent.words)
        for word in filter(None, whole):
            log_prob, child.history = self._words.score(child.history, word)
            child.lm, child.words = child.lm + log_prob, child.words + 1
        if (lm := child.lm + self._words.outlook(letters)) == NEVER:
            return None
        child.bias = weights.lm_weight * lm + weights.word_bonus * (child.words + bool(letters))
        if self._hotwords:
            child.match = self._hotwords.advance(parent.match, token)
            child.bias += self._hotwords.outlook(child.match)
        return child

    def _end(self, prefix: Prefix, acoustic: float) -> Candidate:
        last, history, tokens = 0.0, prefix.history, prefix.tokens
        if prefix.letters:
            last, history = self._words.score(history, prefix.letters)
        lm = prefix.lm + last + self._words.score_end(history)
        words = prefix.words + bool(prefix.letters)
        if self._hotwords:
            acoustic += self._hotwords.bonus(prefix.match)
        return Candidate(self._tokenizer.decode(tokens), acoustic, lm, words, tokens=tokens)


def ranked(candidates: list[Candidate], weights: Weights) -> list[Candidate]:
    """Those that are allowed, if any are, with the best first."""
    allowed = [each for each in candidates if each.lm > NEVER] or candidates
    return sorted(allowed, key=lambda each: each.total(weights), reverse=True)


def _last_whole(prefix: Prefix) -> Prefix:
    words = prefix.words
    while prefix.parent and prefix.letters and prefix.words == words:
        prefix = prefix.parent
    return prefix


def log_add(a: float, b: float) -> float:
    """log(exp(a) + exp(b))."""
    if a < b:
        a, b = b, a
    return a if b == NEVER else a + math.log1p(math.exp(b - a))
