"""The data order: a pure function of the seed, the epoch, the durations and the batch size.

Checkpoints store a position in this order, so the algorithm below never changes. With a `Mix` it
orders that one's entries, in place of the manifest's rows.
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

VERSION = 3  # of the state; `upgrade.py` reads the earlier ones
_UPDATES_PER_POOL = 100
_JITTER = 0.03  # without it a small corpus would give the same batches in every epoch


class Position(NamedTuple):
    epoch: int = 0
    update: int = 0  # how many of that epoch's updates are committed


class Item(NamedTuple):
    """An utterance as planned: all that is known before its audio is read."""

    row: int  # in the manifest
    seconds: float  # at `speed`
    characters: int
    speed: float = 1.0
    epoch: int | None = None  # None: not augmented
    repeat: int = 0  # tells apart the times that data.weights take an utterance in one epoch


@dataclass(frozen=True)
class Update:
    position: Position
    following: Position
    items: tuple[Item, ...]

    @property
    def ends_epoch(self) -> bool:
        return self.following.epoch > self.position.epoch


class _Epoch(NamedTuple):
    entries: NDArray[np.int64]  # in their order
    speeds: NDArray[np.uint8]  # by entry
    spans: NDArray[np.int64]  # (updates, 2), into `entries`
    mixed: tuple[NDArray[np.int64], NDArray[np.int64]] | None  # rows and repeats; else it is a row


class Plan:
    """Utterances are shuffled, sorted by length within pools, and cut into shuffled updates."""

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
        self._manifest, self._mix = manifest, mix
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
            "crop_seconds": crop_seconds,  # which has shortened the manifest's durations
        }

    def updates_in(self, epoch: int) -> int:
        return len(self._epoch(epoch).spans)

    def update(self, position: Position) -> Update:
        epoch, number = position
        entries, speeds, spans, mixed = self._epoch(epoch)
        chosen = entries[slice(*spans[number])]
        rows, repeats = (each[chosen] for each in mixed) if mixed else (chosen, None)
        factors = np.take(self._speeds, speeds[chosen])
        items = tuple(items_at(self._manifest, rows, factors, epoch, repeats))
        last = number + 1 == len(spans)
        return Update(position, Position(epoch + 1) if last else Position(epoch, number + 1), items)

    def updates_from(self, position: Position) -> Iterator[Update]:
        while True:
            update = self.update(position)
            yield update
            position = update.following

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._epochs:
            # Two are kept, since the loader is already in the next when the trainer ends this one.
            self._epochs = {n: kept for n, kept in self._epochs.items() if abs(n - epoch) == 1}
            self._epochs[epoch] = self._draw(epoch)
        return self._epochs[epoch]

    def _draw(self, epoch: int) -> _Epoch:
        def draws(purpose: str, count: int) -> NDArray[np.uint64]:
            return _split_mix(seeds.derive_seed(self._seed, epoch, purpose), count)

        mixed = self._mix.epoch(draws) if self._mix else None
        milliseconds = self._manifest.milliseconds[mixed[0] if mixed else slice(None)]
        count = len(milliseconds)
        speeds = (draws("speed", count) % np.uint64(len(self._speeds))).astype(np.uint8)
        lengths = np.ceil(milliseconds / np.array(self._speeds)[speeds])
        entries = np.argsort(draws("order", count))  # the draws never tie
        pool_size = max(1, _UPDATES_PER_POOL * self._batch_ms * count // int(lengths.sum()))
        for number, pool in enumerate(np.array_split(entries, max(1, count // pool_size))):
            noise = draws(f"jitter {number}", len(pool)) / 2.0**63 - 1
            # Pools rise and fall in turn, so an update across two of them is even as well.
            keys = lengths[pool] * (1 + _JITTER * noise) * (-1) ** number
            pool[:] = pool[np.argsort(keys, kind="stable")]
        spans = _cut(np.cumsum(lengths[entries].astype(np.int64)), self._batch_ms)
        return _Epoch(entries, speeds, spans[np.argsort(draws("updates", len(spans)))], mixed)


def item_at(manifest: Manifest, row: int, speed: float = 1.0, epoch: int | None = None) -> Item:
    return items_at(manifest, np.array([row]), np.array([speed]), epoch)[0]


def items_at(
    manifest: Manifest,
    rows: np.ndarray,
    speeds: np.ndarray,
    epoch: int | None = None,
    repeats: np.ndarray | None = None,
) -> list[Item]:
    columns = rows, manifest.milliseconds[rows] / 1000 / speeds, manifest.characters[rows], speeds
    times = repeat(0) if repeats is None else repeats.tolist()
    return list(map(Item, *(each.tolist() for each in columns), repeat(epoch), times))


def _cut(ends: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
    """Spans as long as `limit` allows, given cumulative lengths. A longer utterance is alone."""
    edges = [0]
    while (start := edges[-1]) < len(ends):
        before = ends[start - 1] if start else 0
        edges.append(max(start + 1, int(ends.searchsorted(before + limit, side="right"))))
    return np.column_stack([edges[:-1], edges[1:]])


def _split_mix(seed: int, count: int) -> NDArray[np.uint64]:
    return seeds.mixed(np.uint64(seed), np.arange(1, count + 1, dtype=np.uint64))
