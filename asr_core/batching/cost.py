"""Dividing utterances up by what they cost in memory and time."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

from asr_core.data.load.plan import Item
from asr_core.distributed.balance import least_loaded
from asr_core.models.base import attention_cost


class Cost:
    """`padded` gives the cost of one utterance that is padded to these seconds and characters."""

    def __init__(self, padded: Callable[[float, int], float] = attention_cost) -> None:
        self._padded = padded

    def of(self, items: Sequence[Item]) -> float:
        """The cost of one padded batch."""
        seconds = max(item.seconds for item in items)
        return len(items) * self._padded(seconds, max(item.characters for item in items))

    def alone(self, item: Item) -> float:
        return self._padded(item.seconds, item.characters)

    def share_out(self, items: Sequence[Item], ranks: int) -> list[list[Item]]:
        """Shares of about equal cost, each with its costliest item first.

        The costliest item left goes to the least loaded rank.
        """
        shares: list[list[Item]] = [[] for _ in range(ranks)]
        ordered = self.costliest_first(items)
        for item, rank in zip(ordered, least_loaded(map(self.alone, ordered), ranks), strict=True):
            shares[rank].append(item)
        return shares

    def costliest_first(self, items: Iterable[Item]) -> list[Item]:
        return sorted(items, key=lambda item: (-self.alone(item), item.row))

    def micro_batches(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> Iterator[list[Item]]:
        while batch := self.first_micro_batch(items, max_cost, max_seconds):
            yield batch
            items = items[len(batch) :]

    def first_micro_batch(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> list[Item]:
        """As many of the leading `items` as stay within both bounds when padded; one at least."""
        seconds, characters, padded = 0.0, 0, self._padded
        for count, item in enumerate(items, 1):
            seconds, characters = max(seconds, item.seconds), max(characters, item.characters)
            if count * seconds > max_seconds or count * padded(seconds, characters) > max_cost:
                return list(items[: max(1, count - 1)])
        return list(items)


class CostWithTokens(Cost):
    """`of_tokens` gives what so many tokens add to those seconds, and `tokens` counts an item's."""

    def __init__(
        self,
        padded: Callable[[float, int], float],
        of_tokens: Callable[[float, int], float],
        tokens: Callable[[Item], int],
    ) -> None:
        super().__init__(padded)
        self._of_tokens, self._tokens = of_tokens, tokens

    def of(self, items: Sequence[Item]) -> float:
        seconds, tokens = max(item.seconds for item in items), max(map(self._tokens, items))
        return super().of(items) + len(items) * self._of_tokens(seconds, tokens)

    def alone(self, item: Item) -> float:
        return super().alone(item) + self._of_tokens(item.seconds, self._tokens(item))

    def first_micro_batch(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> list[Item]:
        most = super().first_micro_batch(items, max_cost, max_seconds)
        counts = range(2, len(most) + 1)
        return most[: 1 + bisect.bisect(counts, max_cost, key=lambda count: self.of(most[:count]))]
