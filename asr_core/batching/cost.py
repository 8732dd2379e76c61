"""Dividing utterances among ranks and micro-batches, by what they cost in memory and time."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from asr_core.data.load.plan import Item
from asr_core.distributed.balance import least_loaded
from asr_core.models.base import attention_cost


class Cost:
    """The cost model of padded batches, in the unit of `utterance_cost`.

    That function gives the cost of one utterance that is padded to so many seconds and characters.

    Attributes:
        max_spread: How many times as much as its cheapest item a micro-batch's costliest may cost.
            The plan's utterances are alike in length, so only joined windows need a limit.
    """

    max_spread = math.inf

    def __init__(self, utterance_cost: Callable[[float, int], float] = attention_cost) -> None:
        self._utterance_cost = utterance_cost

    def of(self, items: Sequence[Item]) -> float:
        """Return the cost of `items` as one padded batch."""
        seconds = max(item.seconds for item in items)
        characters = max(item.characters for item in items)
        return len(items) * self._utterance_cost(seconds, characters)

    def of_item(self, item: Item) -> float:
        """Return the cost of `item` without padding."""
        return self._utterance_cost(item.seconds, item.characters)

    def split_among_ranks(self, items: Sequence[Item], ranks: int) -> list[list[Item]]:
        """Divide `items` into a share for each of the `ranks`, of about equal cost.

        The costliest item left goes to the least loaded rank, so each share is sorted by cost.
        """
        shares: list[list[Item]] = [[] for _ in range(ranks)]
        ordered = self.costliest_first(items)
        costs = [self.of_item(item) for item in ordered]
        for item, rank in zip(ordered, least_loaded(costs, ranks), strict=True):
            shares[rank].append(item)
        return shares

    def costliest_first(self, items: Iterable[Item]) -> list[Item]:
        """Return `items` in descending order of cost, with ties in the manifest's order."""
        return sorted(items, key=lambda item: (-self.of_item(item), item.row))

    def micro_batches(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> Iterator[list[Item]]:
        """Cut `items` into consecutive micro-batches within `max_cost` and `max_seconds`."""
        while batch := self.first_micro_batch(items, max_cost, max_seconds):
            yield batch
            items = items[len(batch) :]

    def first_micro_batch(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> list[Item]:
        """Return as many of the leading `items` as fit in one micro-batch, and one at least.

        When padded, they cost at most `max_cost` and hold at most `max_seconds` of audio.
        """
        seconds = 0.0
        characters = 0
        cost = self._utterance_cost
        for count, item in enumerate(items, 1):
            seconds = max(seconds, item.seconds)
            characters = max(characters, item.characters)
            padded = cost(seconds, characters)
            is_uneven = padded > self.max_spread * cost(item.seconds, item.characters)
            if count * seconds > max_seconds or count * padded > max_cost or is_uneven:
                return list(items[: max(1, count - 1)])
        return list(items)


class CostWithTokens(Cost):
    """The cost model for a loss that grows with frames times tokens, as a transducer's does.

    Args:
        utterance_cost: As for `Cost`.
        token_cost: A function of seconds and tokens, which gives what the tokens add.
        count_tokens: A function that gives an item's number of tokens.
    """

    def __init__(
        self,
        utterance_cost: Callable[[float, int], float],
        token_cost: Callable[[float, int], float],
        count_tokens: Callable[[Item], int],
    ) -> None:
        super().__init__(utterance_cost)
        self._token_cost = token_cost
        self._count_tokens = count_tokens

    def of(self, items: Sequence[Item]) -> float:
        seconds = max(item.seconds for item in items)
        tokens = max(map(self._count_tokens, items))
        return super().of(items) + len(items) * self._token_cost(seconds, tokens)

    def of_item(self, item: Item) -> float:
        return super().of_item(item) + self._token_cost(item.seconds, self._count_tokens(item))

    def first_micro_batch(
        self, items: Sequence[Item], max_cost: float, max_seconds: float
    ) -> list[Item]:
        # Tokens only add to the cost, so the answer is a prefix of the batch without them.
        batch = super().first_micro_batch(items, max_cost, max_seconds)
        sizes = range(2, len(batch) + 1)
        size = 1 + bisect.bisect(sizes, max_cost, key=lambda size: self.of(batch[:size]))
        return batch[:size]
