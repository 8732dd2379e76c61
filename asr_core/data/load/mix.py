"""Weighted corpora: which utterances an epoch holds, and how often."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from asr_core.data.manifest import Manifest
from asr_core.errors import Refused

Rows = NDArray[np.int64]
_MOST_IN_AN_EPOCH, _MOST_GROWTH = 50_000_000, 5  # the plan holds a whole epoch in memory


class Mix:
    """Gives each corpus its share of the seconds. The one that repeats least has one pass."""

    def __init__(self, manifest: Manifest, names: Sequence[str], weights: Sequence[float]) -> None:
        parts = manifest.parts
        if parts is None or parts.min() < 0 or parts.max() >= len(names):
            raise Refused(
                "This recipe would ignore data.weights. Drop them, or have it give each training "
                "Utterance a `part`: the place in data.train of the entry that lists it."
            )
        self._milliseconds, self._names = manifest.milliseconds, names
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
        self._passes = [rate / min(filter(None, rates)) for rate in rates]
        count = sum(
            passes * len(rows) for passes, rows in zip(self._passes, self._rows, strict=True)
        )
        if count > max(_MOST_IN_AN_EPOCH, _MOST_GROWTH * len(manifest)):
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

    def epoch(self, draws: Callable[[str, int], NDArray[np.uint64]]) -> tuple[Rows, Rows]:
        """The rows, and how often each has come before. A part of a pass is drawn anew."""
        rows, repeats = [], []
        for part, (own, passes) in enumerate(zip(self._rows, self._passes, strict=True)):
            whole = int(passes)
            shuffled = own[np.argsort(draws(f"part {part}", len(own)))]
            lengths = self._milliseconds[shuffled]
            middles = np.cumsum(lengths, dtype=np.int64) - lengths / 2
            rest = shuffled[middles < (passes - whole) * self._sizes[part]]
            rows += [np.tile(own, whole), rest]
            repeats += [np.repeat(np.arange(whole), len(own)), np.full(len(rest), whole)]
        return np.concatenate(rows), np.concatenate(repeats)
