"""How many tokens an utterance has, before its audio is read."""

import math
from functools import lru_cache

from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader

_REMEMBERED = 1 << 14  # more than the updates that are planned ahead have


class TokenCounts:
    """Exact for an item of the set. For a made-up one, by the longest text's tokens a character."""

    def __init__(self, reader: Reader) -> None:
        self._manifest, self._tokenizer = reader.manifest, reader.tokenizer
        self._of_row = lru_cache(_REMEMBERED)(self._count)
        longest = int(self._manifest.characters.argmax())
        self._rate = self._of_row(longest) / max(1, int(self._manifest.characters[longest]))

    def __call__(self, item: Item) -> int:
        is_real = item.characters == self._manifest.characters[item.row]
        return self._of_row(item.row) if is_real else math.ceil(item.characters * self._rate)

    def _count(self, row: int) -> int:
        return len(self._tokenizer.encode(self._manifest.text(row))) if self._tokenizer else 0
