"""What a search knows of words: which there are, and how likely each is."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr_core.errors import Refused
from asr_core.lm.ngram import END, SPECIAL_WORDS, START, UNSEEN, NGram
from asr_core.storage.lines import read_lines
from asr_core.text.scripts import count_mixed
from asr_core.tokenizer import UNKNOWN, TextConfig, Tokenizer

# A word that neither the model nor a lexicon has must also be spelt. If that were free, a search
# would run words together, to pay for one unknown word instead of several known ones.
_LOG_PROB_OF_A_LETTER = -math.log(30)
_NOT_A_WORD = re.compile(r"<.*>|\[.*\]|#\d+|!SIL|;;;.*", re.IGNORECASE)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_LAST_LETTER = chr(0x10FFFF)
History = tuple[int, ...]


class WordModel:
    """An optional n-gram model, and an optional lexicon outside of which no word is allowed.

    `ids` are the model's `word_ids`, if those are at hand. The `added` words are allowed in any
    case, and cost no more than <unk>.
    """

    def __init__(
        self,
        ngram: NGram | None,
        lexicon: Iterable[str] | None,
        text: TextConfig,
        *,
        ids: dict[str, int] | None = None,
        added: Iterable[str] = (),
    ) -> None:
        self.ngram, self._added = ngram, set(added)
        self.lexicon = None if lexicon is None else self._added.union(lexicon)
        self.start: History = ngram.advance((), START) if ngram else ()
        self.ids = ids or (word_ids(ngram, text) if ngram else {})
        self.outlook = lru_cache(1 << 18 if ngram or self.lexicon else 0)(self._outlook)

    @cached_property
    def is_by_characters(self) -> bool:
        """Whether each character of Chinese, Thai and the like is a word here, as is usual."""
        words = self.ids if self.lexicon is None else self.lexicon - self._added
        sizes = [len(word) for word in words if not word.isascii() and count_mixed(word)[0]]
        return sizes.count(1) > 0.95 * len(sizes)

    def score(self, history: History, word: str) -> tuple[float, History]:
        """The word's log probability, -inf if it is not allowed; and the history after it."""
        if self.lexicon is not None and word not in self.lexicon:
            return -math.inf, history
        if self.ngram is None:
            return 0.0, history
        number = self.ids.get(word, UNSEEN)
        is_new = number == UNSEEN and self.lexicon is None and word not in self._added
        spelling = self._spelling(word) if is_new else 0.0
        return self.ngram.log_prob(history, number) + spelling, self.ngram.advance(history, number)

    def score_end(self, history: History) -> float:
        return self.ngram.log_prob(history, END) if self.ngram else 0.0

    def _outlook(self, letters: str) -> float:
        """A guess at the score of the best word that begins so; -inf if none is allowed."""
        if not letters:
            return 0.0
        words, unigrams = self._sorted
        first, last = bisect_left(words, letters), bisect_left(words, letters + _LAST_LETTER)
        if first < last:
            return float(unigrams[first:last].max())
        if self.lexicon is not None:
            return -math.inf
        return self._unigram(letters) + self._spelling(letters) if self.ngram else 0.0

    @cached_property
    def _sorted(self) -> tuple[list[str], NDArray[np.float32]]:
        words = sorted([*self.ids, *self._added] if self.lexicon is None else self.lexicon)
        if self.ngram is None:
            return words, np.zeros(len(words), np.float32)
        return words, self.ngram.levels[0].log_probs[[self.ids.get(x, UNSEEN) for x in words]]

    def _unigram(self, word: str) -> float:
        ngram = self.ngram
        return float(ngram.levels[0].log_probs[self.ids.get(word, UNSEEN)]) if ngram else 0.0

    @staticmethod
    def _spelling(word: str) -> float:
        return _LOG_PROB_OF_A_LETTER * (len(word) + 1)


def word_ids(ngram: NGram, text: TextConfig) -> dict[str, int]:
    """The model's words as transcripts have them. Of several that become one, the likeliest."""
    rarest_first = ngram.levels[0].log_probs.argsort(kind="stable").tolist()
    real = (n for n in rarest_first if n >= len(SPECIAL_WORDS) and ngram.words[n] != "<UNK>")
    ids = {text.normalize(ngram.words[n]): n for n in real}
    return {word: n for word, n in sorted(ids.items()) if len(word.split()) == 1}


def read_word_list(path: Path, text: TextConfig) -> set[str]:
    """The first column of a list or a pronouncing dictionary, without markers and variants."""
    entries = (line.split()[0] for _, line in read_lines(path))
    words = (_VARIANT.sub("", entry) for entry in entries if not _NOT_A_WORD.fullmatch(entry))
    return {part for word in words for part in text.normalize(word).split()}


def spell(words: Iterable[str], tokenizer: Tokenizer, source: str) -> dict[str, list[int]]:
    """The tokens of each word for which the tokenizer has all characters."""
    ordered = sorted(words)
    spellings = dict(zip(ordered, tokenizer.encode_all(ordered), strict=True))
    usable = {word: tokens for word, tokens in spellings.items() if UNKNOWN not in tokens}
    if not usable:
        raise Refused(
            f"The model's tokenizer can spell none of the {len(spellings)} words of {source}. "
            "Give words in the language and script of the training text."
        )
    return usable
