"""A search's knowledge of words: which are allowed, and how likely each is."""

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
_LETTER_LOG_PROB = -math.log(30)
_NOT_A_WORD = re.compile(r"<.*>|\[.*\]|#\d+|!SIL|;;;.*", re.IGNORECASE)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_LAST_LETTER = chr(0x10FFFF)
History = tuple[int, ...]


class WordModel:
    """The word-level scores for shallow fusion, from an n-gram model, a lexicon, both or neither.

    Args:
        ngram: The language model. Without one, every allowed word scores 0.
        lexicon: The only words that are allowed, or None to allow all.
        text: The rules by which the model's words are normalised.
        ids: The result of `word_ids` for the model, if that is at hand.
        added: Words, such as hotwords, that are allowed in any case, and cost no more than <unk>.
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
        self.ngram = ngram
        self._added = set(added)
        self.lexicon = None if lexicon is None else self._added.union(lexicon)
        self.start: History = ngram.advance((), START) if ngram else ()
        self.ids = ids or {}
        if ngram and not ids:
            self.ids = word_ids(ngram, text)
        cache_size = 1 << 18 if ngram or self.lexicon else 0
        self.lookahead = lru_cache(cache_size)(self._estimate_lookahead)

    @cached_property
    def is_by_characters(self) -> bool:
        """True if each character of Chinese, Thai and the like is a word here, as is usual."""
        words = self.ids if self.lexicon is None else self.lexicon - self._added
        sizes = [len(word) for word in words if not word.isascii() and count_mixed(word)[0]]
        return sizes.count(1) > 0.95 * len(sizes)

    def score(self, history: History, word: str) -> tuple[float, History]:
        """Return the log probability of `word` after `history`, and the history that follows.

        A word that is not allowed scores -inf.
        """
        if self.lexicon is not None and word not in self.lexicon:
            return -math.inf, history
        if self.ngram is None:
            return 0.0, history
        number = self.ids.get(word, UNSEEN)
        is_new = number == UNSEEN and self.lexicon is None and word not in self._added
        spelling = self._score_spelling(word) if is_new else 0.0
        return self.ngram.log_prob(history, number) + spelling, self.ngram.advance(history, number)

    def score_end(self, history: History) -> float:
        """Return the log probability that the sentence ends after `history`."""
        return self.ngram.log_prob(history, END) if self.ngram else 0.0

    def _estimate_lookahead(self, letters: str) -> float:
        """Guess the score of the best word that begins with `letters`; -inf if none is allowed."""
        if not letters:
            return 0.0
        words, unigrams = self._sorted_words
        first = bisect_left(words, letters)
        last = bisect_left(words, letters + _LAST_LETTER)
        if first < last:
            return float(unigrams[first:last].max())
        if self.lexicon is not None:
            return -math.inf
        return self._score_unigram(letters) + self._score_spelling(letters) if self.ngram else 0.0

    @cached_property
    def _sorted_words(self) -> tuple[list[str], NDArray[np.float32]]:
        words = sorted([*self.ids, *self._added] if self.lexicon is None else self.lexicon)
        if self.ngram is None:
            return words, np.zeros(len(words), np.float32)
        return words, self.ngram.levels[0].log_probs[[self.ids.get(x, UNSEEN) for x in words]]

    def _score_unigram(self, word: str) -> float:
        ngram = self.ngram
        return float(ngram.levels[0].log_probs[self.ids.get(word, UNSEEN)]) if ngram else 0.0

    @staticmethod
    def _score_spelling(word: str) -> float:
        return _LETTER_LOG_PROB * (len(word) + 1)


def word_ids(ngram: NGram, text: TextConfig) -> dict[str, int]:
    """Map the words of `ngram`, normalised by the rules of `text`, to their ids.

    Of several words that become one, the likeliest is taken.
    """
    rarest_first = ngram.levels[0].log_probs.argsort(kind="stable").tolist()
    real = (n for n in rarest_first if n >= len(SPECIAL_WORDS) and ngram.words[n] != "<UNK>")
    ids = {text.normalize(ngram.words[n]): n for n in real}
    return {word: n for word, n in sorted(ids.items()) if len(word.split()) == 1}


def read_word_list(path: Path, text: TextConfig) -> set[str]:
    """Read the words at `path`, a list or a pronouncing dictionary, normalised by `text`.

    Only the first column counts. Markers are left out, and so are the numbers of variants.
    """
    entries = (line.split()[0] for _, line in read_lines(path))
    words = (_VARIANT.sub("", entry) for entry in entries if not _NOT_A_WORD.fullmatch(entry))
    return {part for word in words for part in text.normalize(word).split()}


def spell(words: Iterable[str], tokenizer: Tokenizer, source: str) -> dict[str, list[int]]:
    """Return the tokens of each of `words` whose characters the `tokenizer` all has.

    If there is no such word, the refusal names `source` as their origin.
    """
    ordered = sorted(words)
    spellings = dict(zip(ordered, tokenizer.encode_all(ordered), strict=True))
    usable = {word: tokens for word, tokens in spellings.items() if UNKNOWN not in tokens}
    if not usable:
        raise Refused(
            f"The model's tokenizer can spell none of the {len(spellings)} words of {source}. "
            "Give words in the language and script of the training text."
        )
    return usable
