"""A back-off n-gram model, in sorted arrays of 16 bytes an n-gram."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

START = 0
END = 1
UNSEEN = 2
SPECIAL_WORDS = ("<s>", "</s>", "<unk>")
Ids = NDArray[np.int64]


class Level(NamedTuple):
    """The n-grams of one order. Probabilities and weights are natural logarithms."""

    keys: Ids  # ascending: the index of the first n - 1 words * the vocabulary + the last word
    log_probs: NDArray[np.float32]
    backoffs: NDArray[np.float32]


class NGram:
    """A back-off n-gram model. `log_prob(history, word)` scores a word by its id, with a cache.

    Args:
        words: The vocabulary, which begins with `SPECIAL_WORDS`. A word's id is its index here, and
            in the first level.
        levels: The n-grams of each order, from the unigrams up.
    """

    def __init__(self, words: Sequence[str], levels: list[Level]) -> None:
        self.words = words
        self.levels = levels
        self.log_prob = lru_cache(1 << 16)(self._log_prob)

    @property
    def order(self) -> int:
        """The length of the longest n-grams."""
        return len(self.levels)

    def advance(self, history: tuple[int, ...], word: int) -> tuple[int, ...]:
        """Return `history` followed by `word`, cut to the length that the model can use."""
        return (*history, word)[1 - self.order :] if self.order > 1 else ()

    def ngrams(self, order: int) -> Ids:
        """Return the word ids of all n-grams of one `order`, as (count, order)."""
        indices = np.arange(len(self.levels[order - 1].keys))
        columns = []
        for level in reversed(self.levels[:order]):
            indices, words = np.divmod(level.keys[indices], len(self.words))
            columns.append(words)
        return np.column_stack(columns[::-1])

    def locate(self, ngrams: NDArray[np.integer]) -> Ids:
        """Return the index in its level of each of `ngrams` (count, order), or -1 if absent."""
        indices = np.zeros(len(ngrams), np.int64)
        for level, words in zip(self.levels, ngrams.T, strict=False):
            if not len(level.keys):
                return np.full(len(ngrams), -1)
            keys = indices * len(self.words) + words  # They are negative from the first miss on.
            found = level.keys.searchsorted(keys).clip(max=len(level.keys) - 1)
            indices = np.where(level.keys[found] == keys, found, -1)
        return indices

    def log_probs(self, ngrams: NDArray[np.integer]) -> NDArray[np.float64]:
        """Return the log probability of the last word of each of `ngrams` (count, order)."""
        order = ngrams.shape[1]
        indices = self.locate(ngrams)
        log_probs = np.zeros(len(ngrams))
        log_probs[indices >= 0] = self.levels[order - 1].log_probs[indices[indices >= 0]]
        rows = np.flatnonzero(indices < 0)
        if len(rows):
            histories = self.locate(ngrams[rows, :-1])
            is_known = histories >= 0
            log_probs[rows[is_known]] = self.levels[order - 2].backoffs[histories[is_known]]
            log_probs[rows] += self.log_probs(ngrams[rows, 1:])
        return log_probs

    def _log_prob(self, history: tuple[int, ...], word: int) -> float:
        index = self._find((*history, word))
        if index is not None:
            return float(self.levels[len(history)].log_probs[index])
        index = self._find(history)
        backoff = 0.0 if index is None else float(self.levels[len(history) - 1].backoffs[index])
        return backoff + self.log_prob(history[1:], word)

    def _find(self, ngram: tuple[int, ...]) -> int | None:
        index = ngram[0]
        for level, word in zip(self.levels[1:], ngram[1:], strict=False):
            key = index * len(self.words) + word
            index = int(level.keys.searchsorted(key))
            if index == len(level.keys) or level.keys[index] != key:
                return None
        return index
