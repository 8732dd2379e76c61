"""Weighted corpora: which utterances an epoch holds, and how often."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from asr_core.data.manifest import Manifest
from asr_core.errors import Refused

Rows = NDArray[np.int64]
# The plan holds a whole epoch in memory, so one that exceeds both of these limits is refused.
_MAX_EPOCH_UTTERANCES = 50_000_000
_MAX_EPOCH_GROWTH = 5  # times the size of the set


class Mix:
    """A weighting that gives each corpus its share of an epoch's seconds.

    The corpus that repeats least has one pass in an epoch.

    Args:
        manifest: The training set, whose `parts` say which corpus each row is from.
        names: The entries of `data.train`.
        weights: A weight for each of them.
    """

    def __init__(self, manifest: Manifest, names: Sequence[str], weights: Sequence[float]) -> None:
        parts = manifest.parts
        if parts is None or parts.min() < 0 or parts.max() >= len(names):
            raise Refused(
                "This recipe would ignore data.weights. Drop them, or have it give each training "
                "Utterance a `part`: the place in data.train of the entry that lists it."
            )
        self._milliseconds = manifest.milliseconds
        self._names = names
        self._rows = [np.flatnonzero(parts == part) for part in range(len(names))]
        self._sizes = [int(self._milliseconds[rows].sum(dtype=np.int64)) for rows in self._rows]
        self.shares = [round(weight / sum(weights), 12) for weight in weights]
        self.digest = hashlib.sha256(parts.astype("<i2").tobytes()).hexdigest()[:16]
        rates = []
        for name, share, size in zip(names, self.shares, self._sizes, strict=True):
            if share and not size:
                raise Refused(
                    f"data.weights gives {name} a share, but it has no utterance to train on. "
                    "Check the filters and the dev split, or give it a weight of 0."
                )
            rates.append(share / size if share else 0.0)
        lowest_rate = min(rate for rate in rates if rate)
        self._passes = [rate / lowest_rate for rate in rates]
        count = sum(
            passes * len(rows) for passes, rows in zip(self._passes, self._rows, strict=True)
        )
        if count > max(_MAX_EPOCH_UTTERANCES, _MAX_EPOCH_GROWTH * len(manifest)):
            raise Refused(
                f"With data.weights={list(weights)} an epoch has {count:,.0f} utterances: "
                "it lasts for a pass over the corpus that repeats least. Raise that one's weight."
            )

    def __str__(self) -> str:
        columns = zip(self._names, self._sizes, self.shares, self._passes, strict=True)
        return "\n".join(
            f"{name}: {size / 3.6e6:.2f} h, {share:.1%} of the audio, {passes:.2f} passes an epoch"
            for name, size, share, passes in columns
        )

    def draw_epoch(self, draw: Callable[[str, int], NDArray[np.uint64]]) -> tuple[Rows, Rows]:
        """Return an epoch's rows, and for each how many times it has come before.

        A fraction of a pass is sampled by `draw`, which gives so many random numbers for a label.
        """
        rows = []
        repeats = []
        for part, (part_rows, passes) in enumerate(zip(self._rows, self._passes, strict=True)):
            full_passes = int(passes)
            rows.append(np.tile(part_rows, full_passes))
            repeats.append(np.repeat(np.arange(full_passes), len(part_rows)))

            shuffled = part_rows[np.argsort(draw(f"part {part}", len(part_rows)))]
            lengths = self._milliseconds[shuffled]
            middles = np.cumsum(lengths, dtype=np.int64) - lengths / 2
            partial_pass = shuffled[middles < (passes - full_passes) * self._sizes[part]]
            rows.append(partial_pass)
            repeats.append(np.full(len(partial_pass), full_passes))
        return np.concatenate(rows), np.concatenate(repeats)
