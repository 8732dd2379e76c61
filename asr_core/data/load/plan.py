"""The data order: a pure function of the seed, the epoch, the durations and the batch size.

Checkpoints store a position in this order, so the algorithm below never changes. It orders an
epoch's entries. Those are the manifest's rows, or under a `Mix` the rows that it has drawn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr_core import seeds
from asr_core.data.load.mix import Mix
from asr_core.data.manifest import Manifest

VERSION = 3  # of the state; `asr_core.data.upgrade` reads the earlier ones
_UPDATES_PER_POOL = 100
_JITTER = 0.03  # Without it a small corpus would give the same batches in every epoch.


class Position(NamedTuple):
    """A place in the data order."""

    epoch: int = 0
    update: int = 0  # how many of that epoch's updates are committed


class Item(NamedTuple):
    """An utterance as planned: all that is known before its audio is read."""

    row: int  # in the manifest
    seconds: float  # at `speed`
    characters: int
    speed: float = 1.0
    epoch: int | None = None  # None if it is not augmented
    repeat: int = 0  # distinguishes the times that data.weights take an utterance in one epoch
    layout: "Layout | None" = None  # If it is given, this is a window that a `Joiner` has made.

    @property
    def utterances(self) -> "list[Item]":
        """The planned utterances that it trains on: a window's parts, or else itself."""
        return [self] if self.layout is None else [part.item for part in self.layout.parts]


class Part(NamedTuple):
    """An utterance within a window."""

    item: Item
    start: float  # in seconds


class Layout(NamedTuple):
    """The utterances of a window. One without any is filled with noise."""

    parts: tuple[Part, ...] = ()
    cut_off: Part | None = None  # begins before the window's end, and is trained on elsewhere
    earlier_rows: int = 0  # how many of the manifest's rows before the first give earlier text


@dataclass(frozen=True)
class Update:
    """The utterances of one optimizer step, over all ranks."""

    position: Position
    next_position: Position  # of the next update
    items: tuple[Item, ...]

    @property
    def ends_epoch(self) -> bool:
        """True for the last update of an epoch."""
        return self.next_position.epoch > self.position.epoch


class _Epoch(NamedTuple):
    order: NDArray[np.int64]  # the entries, as they are cut into updates
    speed_indices: NDArray[np.uint8]  # by entry
    spans: NDArray[np.int64]  # (updates, 2), into `order`
    rows: NDArray[np.int64] | None  # by entry; None without a mix, where an entry is a row
    repeats: NDArray[np.int64] | None  # likewise


class Plan:
    """A bucketing sampler whose position is two integers, whatever the number of ranks.

    Utterances are shuffled, sorted by length within pools, and cut into updates, which are
    shuffled again. `identity` holds all that the order depends on, and is stored in checkpoints.

    Args:
        manifest: The training set.
        seed: The run's seed.
        batch_seconds: The most audio in an update, over all ranks. A longer utterance is alone.
        speeds: The factors of speed perturbation.
        mix: The weighting of corpora. Without one, an epoch has each utterance once.
        crop_seconds: The length to which the manifest's durations have been cropped, if any.
    """

    def __init__(
        self,
        manifest: Manifest,
        *,
        seed: int,
        batch_seconds: float,
        speeds: Sequence[float],
        mix: Mix | None = None,
        crop_seconds: float | None = None,
    ) -> None:
        self._manifest = manifest
        self._mix = mix
        self._seed = seed
        self._batch_ms = max(1, round(batch_seconds * 1000))
        self._speeds = list(speeds)
        self._epochs: dict[int, _Epoch] = {}
        self.identity: dict[str, Any] = {
            "version": VERSION,
            "fingerprint": manifest.fingerprint,
            "seed": seed,
            "batch_seconds": batch_seconds,
            "speeds": self._speeds,
            "shares": mix.shares if mix else None,
            "parts": mix.digest if mix else None,
            "crop_seconds": crop_seconds,
        }

    def updates_in(self, epoch: int) -> int:
        """Return the number of updates in `epoch`."""
        return len(self._get_epoch(epoch).spans)

    def update(self, position: Position) -> Update:
        """Return the update at `position`, which needs none of the epochs before it."""
        epoch = self._get_epoch(position.epoch)
        start, end = epoch.spans[position.update]
        entries = epoch.order[start:end]
        rows = entries if epoch.rows is None else epoch.rows[entries]
        repeats = None if epoch.repeats is None else epoch.repeats[entries]
        speeds = np.take(self._speeds, epoch.speed_indices[entries])
        items = tuple(items_at(self._manifest, rows, speeds, position.epoch, repeats))
        if position.update + 1 == len(epoch.spans):
            return Update(position, Position(position.epoch + 1), items)
        return Update(position, Position(position.epoch, position.update + 1), items)

    def updates_from(self, position: Position) -> Iterator[Update]:
        """Yield the updates from `position` on, without an end."""
        while True:
            update = self.update(position)
            yield update
            position = update.next_position

    def _get_epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._epochs:
            # A neighbour stays, since the loader is in the next epoch before the trainer is.
            self._epochs = {n: drawn for n, drawn in self._epochs.items() if abs(n - epoch) == 1}
            self._epochs[epoch] = self._draw_epoch(epoch)
        return self._epochs[epoch]

    def _draw_epoch(self, epoch: int) -> _Epoch:
        def draw(label: str, count: int) -> NDArray[np.uint64]:
            seed = np.uint64(seeds.derive_seed(self._seed, epoch, label))
            return seeds.splitmix64(seed, np.arange(1, count + 1, dtype=np.uint64))

        rows = repeats = None
        milliseconds = self._manifest.milliseconds
        if self._mix:
            rows, repeats = self._mix.draw_epoch(draw)
            milliseconds = milliseconds[rows]
        count = len(milliseconds)
        speed_indices = (draw("speed", count) % np.uint64(len(self._speeds))).astype(np.uint8)
        lengths = np.ceil(milliseconds / np.array(self._speeds)[speed_indices])
        order = np.argsort(draw("order", count))  # The draws never tie.
        pool_size = max(1, _UPDATES_PER_POOL * self._batch_ms * count // int(lengths.sum()))
        for number, pool in enumerate(np.array_split(order, max(1, count // pool_size))):
            noise = draw(f"jitter {number}", len(pool)) / 2.0**63 - 1
            # Pools rise and fall in turn, so an update across two of them is even as well.
            keys = lengths[pool] * (1 + _JITTER * noise) * (-1) ** number
            pool[:] = pool[np.argsort(keys, kind="stable")]
        spans = _cut_into_spans(np.cumsum(lengths[order].astype(np.int64)), self._batch_ms)
        spans = spans[np.argsort(draw("updates", len(spans)))]
        return _Epoch(order, speed_indices, spans, rows, repeats)


def item_at(manifest: Manifest, row: int, speed: float = 1.0, epoch: int | None = None) -> Item:
    """Return the item for a `row` of `manifest` at `speed`. With an `epoch` it is augmented."""
    return items_at(manifest, np.array([row]), np.array([speed]), epoch)[0]


def items_at(
    manifest: Manifest,
    rows: np.ndarray,
    speeds: np.ndarray,
    epoch: int | None = None,
    repeats: np.ndarray | None = None,
) -> list[Item]:
    """Return the items for some rows of a set.

    Args:
        manifest: The set.
        rows: The rows.
        speeds: A speed for each.
        epoch: The epoch that seeds their augmentation, or None for no augmentation.
        repeats: How many times each has come before in the epoch. None stands for 0.
    """
    seconds = manifest.milliseconds[rows] / 1000 / speeds
    columns = (
        rows.tolist(),
        seconds.tolist(),
        manifest.characters[rows].tolist(),
        speeds.tolist(),
        repeat(epoch),
        repeat(0) if repeats is None else repeats.tolist(),
    )
    return list(map(Item, *columns))


def _cut_into_spans(ends: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
    """Return spans as long as `limit` allows, given cumulative lengths. None is empty."""
    edges = [0]
    while edges[-1] < len(ends):
        start = edges[-1]
        before = ends[start - 1] if start else 0
        edges.append(max(start + 1, int(ends.searchsorted(before + limit, side="right"))))
    return np.column_stack([edges[:-1], edges[1:]])
