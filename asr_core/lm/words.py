"""What a search knows of words: which there are, and how likely each is."""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from asr_core.errors import Refused
from asr_core.lines import read_lines
from asr_core.lm.ngram import END, SPECIAL_WORDS, START, UNSEEN, NGram
from asr_core.text.scripts import count_mixed
from asr_core.tokenizer import UNKNOWN, TextConfig, Tokenizer

# A word that neither the model nor a lexicon has must also be spelt. If that were free, a search
# would run words together, to pay for one unknown word instead of several known ones.
_LOG_PROB_OF_A_LETTER = -math.log(30)
_NOT_A_WORD = re.compile(r"<.*>|\[.*\]|#\d+|!SIL|;;;.*", re.IGNORECASE)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
History = tuple[int, ...]


class WordModel:
    """An optional n-gram model, and an optional lexicon outside of which no word is allowed."""

    def __init__(self, ngram: NGram | None, lexicon: Iterable[str] | None, text: TextConfig):
        self.ngram = ngram
        self.lexicon = None if lexicon is None else set(lexicon)
        self.start: History = ngram.advance((), START) if ngram else ()
        self.ids = word_ids(ngram, text) if ngram else {}

    @cached_property
    def is_by_characters(self) -> bool:
        """Whether each character of Chinese, Thai and the like is a word here, as is usual."""
        words = self.ids if self.lexicon is None else self.lexicon
        sizes = [len(word) for word in words if count_mixed(word)[0]]
        return sizes.count(1) > 0.95 * len(sizes)

    def score(self, history: History, word: str) -> tuple[float, History]:
        """The word's log probability, -inf if it is not allowed; and the history after it."""
        if self.lexicon is not None and word not in self.lexicon:
            return -math.inf, history
        if self.ngram is None:
            return 0.0, history
        number = self.ids.get(word, UNSEEN)
        spelling = self._spelling(word) if number == UNSEEN and self.lexicon is None else 0.0
        return self.ngram.log_prob(history, number) + spelling, self.ngram.advance(history, number)

    def score_end(self, history: History) -> float:
        return self.ngram.log_prob(history, END) if self.ngram else 0.0

    def outlook(self, letters: str) -> float:
        """A guess at the score of the best word that begins so; -inf if none is allowed."""
        if (known := self._outlooks.get(letters)) is not None:
            return known
        if self.lexicon is not None:
            return -math.inf
        return self._unigram(letters) + self._spelling(letters) if self.ngram else 0.0

    @cached_property
    def _outlooks(self) -> dict[str, float]:
        outlooks = {"": 0.0}
        words = self.ids if self.lexicon is None else self.lexicon
        for word in sorted(words, key=self._unigram, reverse=True):
            for length in range(1, len(word) + 1):
                outlooks.setdefault(word[:length], self._unigram(word))
        return outlooks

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
    return {word: n for word, n in ids.items() if len(word.split()) == 1}


def read_word_list(path: Path, text: TextConfig) -> set[str]:
    """The first column of a list or a pronouncing dictionary, without markers and variants."""
    entries = (line.split()[0] for _, line in read_lines(path))
    words = (_VARIANT.sub("", entry) for entry in entries if not _NOT_A_WORD.fullmatch(entry))
    return {part for word in words for part in text.normalize(word).split()}


def spell(words: Iterable[str], tokenizer: Tokenizer, source: str) -> dict[str, list[int]]:
    """The tokens of each word for which the tokenizer has all characters."""
    spellings = {word: tokenizer.encode(word) for word in sorted(words)}
    usable = {word: tokens for word, tokens in spellings.items() if UNKNOWN not in tokens}
    if not usable:
        raise Refused(
            f"The model's tokenizer can spell none of the {len(spellings)} words of {source}. "
            "Give words in the language and script of the training text."
        )
    return usable
