"""Counting an utterance's tokens before its audio is read."""

import math
from functools import lru_cache

from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader

_CACHE_SIZE = 1 << 14  # more utterances than are ever planned ahead


class TokenCounts:
    """A function from an item to its number of tokens.

    The count is exact for an item of the set. For a synthetic one it is estimated from the ratio of
    tokens to characters in the set's longest text.
    """

    def __init__(self, reader: Reader) -> None:
        self._manifest = reader.manifest
        self._tokenizer = reader.tokenizer
        self._count_cached = lru_cache(_CACHE_SIZE)(self._count)
        longest = int(self._manifest.characters.argmax())
        characters = int(self._manifest.characters[longest])
        self._tokens_per_character = self._count_cached(longest) / max(1, characters)

    def __call__(self, item: Item) -> int:
        if item.characters == self._manifest.characters[item.row]:
            return self._count_cached(item.row)
        return math.ceil(item.characters * self._tokens_per_character)

    def _count(self, row: int) -> int:
        return len(self._tokenizer.encode(self._manifest.text(row))) if self._tokenizer else 0
