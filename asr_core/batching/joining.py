"""Joining an update's utterances into windows, before it is divided among ranks.

The windows follow from the seed and the update alone, so no split of a batch changes them.
"""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asr_core.data.load.plan import Item, Layout, Part
from asr_core.data.manifest import Manifest
from asr_core.features.augment import Joining
from asr_core.seeds import derive_seed

_FULL_SHARE = 0.75  # The other windows end early, as the last one of a recording does.
_GAP_SHARE = 0.5  # of the utterances that have a gap before them
_MAX_GAP_SECONDS = 1.0
_MAX_EARLIER_ROWS = 24
_CHARACTERS_PER_TOKEN = 3
_MIN_NOISE_SECONDS = 0.5
_TOKENS_AROUND_A_PART = 2  # its start and its end


@dataclass(frozen=True)
class Joiner:
    """The maker of windows for one set.

    Attributes:
        options: How much is joined, and how much noise is added.
        manifest: The set.
        count_tokens: Gives an item's number of tokens.
        seconds: The length of a full window.
        max_tokens: The most tokens of a window.
        seed: The run's seed.
    """

    options: Joining
    manifest: Manifest
    count_tokens: Callable[[Item], int]
    seconds: float
    max_tokens: int
    seed: int

    @property
    def max_characters(self) -> int:
        """About the most characters that a window and its earlier text can have together."""
        return 2 * self.max_tokens * _CHARACTERS_PER_TOKEN

    def join(self, items: Sequence[Item]) -> list[Item]:
        """Return windows and single utterances that have each of `items` exactly once."""
        joined = []
        by_language = defaultdict[str | None, list[Item]](list)
        for item in items:
            tokens = self.count_tokens(item) + _TOKENS_AROUND_A_PART
            if item.seconds <= self.seconds and tokens <= self.max_tokens:
                by_language[self.manifest.about(item.row).language].append(item)
            else:
                joined.append(item)
        for alike in by_language.values():
            joined += self._join_alike(alike)
        return joined

    def _join_alike(self, items: list[Item]) -> list[Item]:
        first = items[0]
        # Only the method `random` gives the same numbers in every release of Python.
        draw = random.Random(
            derive_seed(self.seed, "join", str(first.epoch), first.row, first.repeat)
        ).random
        waiting = deque(sorted(items, key=lambda _: draw()))
        windows = [self._make_noise(x, draw) for x in items if draw() < self.options.non_speech]
        seconds = sum(item.seconds for item in items)
        # The number of windows is rounded at random, which keeps its mean.
        for _ in range(int(self.options.share * seconds / self.seconds + draw())):
            if waiting:
                windows.append(self._fill_window(waiting, draw))
        return [*windows, *waiting]

    def _fill_window(self, waiting: deque[Item], draw: Callable[[], float]) -> Item:
        """Take one or more of the `waiting` utterances, and return their window."""
        is_full = draw() < _FULL_SHARE
        limit = self.seconds if is_full else draw() * self.seconds
        parts: list[Part] = []
        cut_off = None
        end = 0.0
        tokens = 0
        while waiting:
            item = waiting[0]
            gap = draw() * _MAX_GAP_SECONDS if draw() < _GAP_SHARE else 0.0
            start = end + gap if parts else min(gap, self.seconds - item.seconds)
            tokens += self.count_tokens(item) + _TOKENS_AROUND_A_PART
            if parts and start + item.seconds > limit:
                cut_off = Part(item, start) if is_full and start < limit else None
                break
            if tokens > self.max_tokens:
                break
            parts.append(Part(waiting.popleft(), start))
            end = start + item.seconds
        seconds = self.seconds if cut_off else min(end, self.seconds)
        return self._make_item(parts[0].item, seconds, Layout(tuple(parts), cut_off), draw)

    def _make_noise(self, beside: Item, draw: Callable[[], float]) -> Item:
        """Return a window of noise, which takes its seed and its language from `beside`."""
        # The length is uniform on a log scale, since long noise costs much and teaches little more.
        seconds = _MIN_NOISE_SECONDS * (self.seconds / _MIN_NOISE_SECONDS) ** draw()
        return self._make_item(beside, seconds, Layout(), draw)

    def _make_item(
        self, first: Item, seconds: float, layout: Layout, draw: Callable[[], float]
    ) -> Item:
        """Return a window with its earlier text drawn, and counted among its characters."""
        rows = math.ceil(draw() * _MAX_EARLIER_ROWS) if draw() < self.options.earlier_text else 0
        earlier = int(self.manifest.characters[max(0, first.row - rows) : first.row].sum())
        own = sum(part.item.characters for part in layout.parts)
        characters = min(own + min(earlier, self.max_characters // 2), self.max_characters)
        layout = layout._replace(earlier_rows=rows)
        return first._replace(seconds=seconds, characters=characters, layout=layout)
