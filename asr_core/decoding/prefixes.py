"""Token sequences as a beam search grows them: their words, and what those add to a score."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import NO_MATCH, Hotwords, Match
from asr_core.lm.words import History, WordModel
from asr_core.text.scripts import space_out_characters
from asr_core.tokenizer import BLANK, WORD_START, Tokenizer

LOG_ZERO = -math.inf
TOKEN_BEAM = 14.0  # A token whose log probability is this far below the best is not tried.


@dataclass(eq=False, slots=True)
class Prefix:
    """A token sequence in a search's tree, as complete words and the letters of one more."""

    parent: "Prefix | None"
    token: int
    letters: str
    history: History
    lm: float = 0.0  # of the complete words
    words: int = 0
    match: Match = NO_MATCH  # of hotwords
    bias: float = 0.0  # what pruning adds to the acoustic score
    children: dict[int, "Prefix | None"] = field(default_factory=dict)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The token ids from the root of the tree to this prefix."""
        tokens = []
        prefix = self
        while prefix.parent:
            tokens.append(prefix.token)
            prefix = prefix.parent
        return tuple(reversed(tokens))


class Prefixes:
    """Extends prefixes by tokens, and scores the words and hotwords that they spell.

    Args:
        tokenizer: The acoustic model's tokenizer.
        words: Scores the words, and says which are allowed.
        hotwords: The phrases to favour.
    """

    def __init__(self, tokenizer: Tokenizer, words: WordModel, hotwords: Hotwords | None) -> None:
        self._tokenizer = tokenizer
        self._words = words
        self._hotwords = hotwords
        self.surfaces = tokenizer.surfaces
        if words.is_by_characters:
            self.surfaces = [space_out_characters(each, WORD_START) for each in self.surfaces]

    def empty(self) -> Prefix:
        """Return the root of a new tree."""
        return Prefix(None, BLANK, "", self._words.start)

    def child(self, parent: Prefix, token: int, weights: Weights) -> Prefix | None:
        """Return `parent` extended by `token`, or None if the lexicon rules that out.

        The result is cached in `parent`, so one tree must always be given the same `weights`.
        """
        if token not in parent.children:
            parent.children[token] = self._extend(parent, token, weights)
        return parent.children[token]

    def candidates(self, scored: Iterable[tuple[Prefix, float]]) -> list[Candidate]:
        """Return a candidate for each prefix in `scored`, which pairs it with its acoustic score.

        If a prefix may not end here, its `lm` is -inf. If none may, the audio stops inside a word
        of the lexicon, and that word is left out.
        """
        scored = list(scored)
        ended = [self._finish(prefix, acoustic) for prefix, acoustic in scored]
        if any(each.lm > LOG_ZERO for each in ended):
            return ended
        return [self._finish(_drop_partial_word(prefix), acoustic) for prefix, acoustic in scored]

    def _extend(self, parent: Prefix, token: int, weights: Weights) -> Prefix | None:
        *complete, letters = (parent.letters + self.surfaces[token]).split(WORD_START)
        child = Prefix(parent, token, letters, parent.history, parent.lm, parent.words)
        for word in filter(None, complete):
            log_prob, child.history = self._words.score(child.history, word)
            child.lm += log_prob
            child.words += 1
        lm = child.lm + self._words.lookahead(letters)
        if lm == LOG_ZERO:
            return None
        words = child.words + 1 if letters else child.words
        child.bias = weights.lm_weight * lm + weights.word_bonus * words
        if self._hotwords:
            child.match = self._hotwords.advance(parent.match, token)
            child.bias += self._hotwords.lookahead(child.match)
        return child

    def _finish(self, prefix: Prefix, acoustic: float) -> Candidate:
        last = 0.0
        history = prefix.history
        tokens = prefix.tokens
        words = prefix.words
        if prefix.letters:
            last, history = self._words.score(history, prefix.letters)
            words += 1
        lm = prefix.lm + last + self._words.score_end(history)
        if self._hotwords:
            acoustic += self._hotwords.bonus(prefix.match)
        return Candidate(self._tokenizer.decode(tokens), acoustic, lm, words, tokens=tokens)


def rank_candidates(candidates: list[Candidate], weights: Weights) -> list[Candidate]:
    """Sort `candidates` by `weights`, best first. If any are allowed, the others are left out."""
    allowed = [each for each in candidates if each.lm > LOG_ZERO] or candidates
    return sorted(allowed, key=lambda each: each.total(weights), reverse=True)


def _drop_partial_word(prefix: Prefix) -> Prefix:
    words = prefix.words
    while prefix.parent and prefix.letters and prefix.words == words:
        prefix = prefix.parent
    return prefix


def log_add(a: float, b: float) -> float:
    """Return log(exp(a) + exp(b))."""
    if a < b:
        a, b = b, a
    return a if b == LOG_ZERO else a + math.log1p(math.exp(b - a))
