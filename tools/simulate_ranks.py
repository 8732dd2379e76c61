"""Padding, and the imbalance between ranks, from the real plan on made-up durations."""

import argparse
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from asr_core.batching.cost import Cost
from asr_core.data.load.plan import Plan, Position
from asr_core.system.tables import format_table

from made_up import realistic_seconds

_CASES = ((1, 100), (1, 1400), (8, 1400), (64, 1400), (64, 11_200))  # ranks, seconds an update


def simulate(seconds: np.ndarray, ranks: int, batch_seconds: float, most: float) -> list[str]:
    """One epoch. A rank's time is taken to be the cost of its padded micro-batches."""
    manifest: Any = _Durations(seconds)
    plan = Plan(manifest, seed=42, batch_seconds=batch_seconds, speeds=[0.9, 1.0, 1.1])
    cost = Cost()
    audio = padded = slowest = mean = 0.0
    for number in range(plan.updates_in(0)):
        items = plan.update(Position(0, number)).items
        shares = [
            list(cost.micro_batches(share, math.inf, most))
            for share in cost.share_out(items, ranks)
        ]
        loads = [sum(map(cost.of, share)) for share in shares]
        audio += sum(item.seconds for item in items)
        padded += sum(len(x) * max(item.seconds for item in x) for share in shares for x in share)
        slowest, mean = slowest + max(loads), mean + sum(loads) / ranks
    return [f"{1 - audio / padded:.1%}", f"{slowest / mean - 1:.1%}"]


class _Durations(SimpleNamespace):
    """All that a plan asks of a manifest."""

    def __init__(self, seconds: np.ndarray) -> None:
        milliseconds, characters = ((seconds * rate).astype(np.int32) for rate in (1000, 15))
        super().__init__(milliseconds=milliseconds, characters=characters, fingerprint="")

    def __len__(self) -> int:
        return len(self.milliseconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=281_241, help="(LibriSpeech's)")
    parser.add_argument("--micro-batch-seconds", type=float, default=math.inf)
    given = parser.parse_args()
    spreads = {
        "read speech": realistic_seconds(given.utterances),
        "log-normal": np.random.default_rng(0).lognormal(1.5, 0.7, given.utterances).clip(0.5, 30),
    }
    rows = [
        [name, *case, *simulate(seconds, *case, given.micro_batch_seconds)]
        for name, seconds in spreads.items()
        for case in _CASES
    ]
    print(format_table(("durations", "ranks", "batch (s)", "padding", "slowest over mean"), rows))


if __name__ == "__main__":
    main()
