"""Dividing utterances up by what they cost in memory and time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from asr_core.data.plan import Item
from asr_core.distributed.balance import least_loaded
from asr_core.layers.speech_model import attention_cost


class Cost:
    """`padded` gives the cost of one utterance that is padded to these seconds and characters.

    `of_tokens` gives what so many tokens add, and `tokens` counts an item's.
    """

    def __init__(
        self,
        padded: Callable[[float, int], float] = attention_cost,
        of_tokens: Callable[[float, int], float] = lambda seconds, tokens: 0.0,
        tokens: Callable[[Item], int] = lambda item: 0,
    ) -> None:
        self._padded, self._of_tokens, self._tokens = padded, of_tokens, tokens

    def of(self, items: Sequence[Item]) -> float:
        """The cost of one padded batch."""
        seconds, tokens = max(item.seconds for item in items), max(map(self._tokens, items))
        return len(items) * self._each(seconds, max(item.characters for item in items), tokens)

    def alone(self, item: Item) -> float:
        return self._each(item.seconds, item.characters, self._tokens(item))

    def _each(self, seconds: float, characters: int, tokens: int) -> float:
        return self._padded(seconds, characters) + self._of_tokens(seconds, tokens)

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
        seconds, characters, tokens = 0.0, 0, 0
        for count, item in enumerate(items, 1):
            seconds, characters = max(seconds, item.seconds), max(characters, item.characters)
            tokens = max(tokens, self._tokens(item))
            cost = count * self._each(seconds, characters, tokens)
            if count * seconds > max_seconds or cost > max_cost:
                return list(items[: max(1, count - 1)])
        return list(items)
