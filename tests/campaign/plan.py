"""The kinds of fault, and how they are distributed over runs. All follows from the seed."""

from dataclasses import dataclass
from random import Random

PHASES = ("start-up", "preparing", "resuming", "training", "validation", "saving", "pruning")
_WITH_WORKERS = tuple(phase for phase in PHASES if phase != "preparing")
# Elsewhere a rank that stands still cannot be told from one with slow storage.
_TIMED = ("training", "validation", "saving")
KINDS = {
    "kill the job": PHASES,
    "kill a rank": PHASES,
    "freeze a rank": PHASES,
    "stall a rank": _TIMED,
    "kill a rank and its rescuer": _TIMED,
    "kill a rank at each start": _TIMED,
    "kill a rank with a shard": _TIMED,
    "suspend the job": PHASES,
    "kill a worker": _WITH_WORKERS,
    "freeze a worker": _WITH_WORKERS,
    "stop signal": PHASES,
    "memory cap": PHASES,
    "full disk": PHASES,
    "damage a checkpoint": PHASES,
    "damage prepared data": PHASES,
    "damage the records": PHASES,
    "damage the status or notes": PHASES,
    "audio vanishes": PHASES,
    "other ranks": PHASES,
    "other workers": PHASES,
}
_RANKS_NEEDED = {"kill a rank": 2, "kill a rank with a shard": 2, "freeze a rank": 3}
_RANKS_NEEDED |= {"kill a rank and its rescuer": 3, "kill a rank at each start": 3}
# These split a batch differently, or add its norms up in another order.
_INEXACT = ("memory cap", "other ranks", "kill a rank at each start", "kill a rank with a shard")
_FAULTS_PER_SERIES = 8


@dataclass(frozen=True)
class Fault:
    """A key of `KINDS`, the phase in which it is injected, and the seed of its details."""

    kind: str
    phase: str
    seed: int


@dataclass(frozen=True)
class Setup:
    """The recipe and the settings of a run. Each setup has its own clean reference run."""

    recipe: str
    accelerate: bool
    ranks: int
    is_exact: bool  # with dropout, and no fault that splits a batch differently

    def __str__(self) -> str:
        path = "accelerated" if self.accelerate else "plain"
        style = "exact" if self.is_exact else "split"
        return f"{self.recipe}-{path}-{self.ranks}-{style}"


@dataclass(frozen=True)
class Series:
    """Faults that hit one run in turn. If the run finishes before the last, another begins."""

    number: int
    setup: Setup
    faults: tuple[Fault, ...]


def plan_series(total: int, seed: int, kinds: list[str]) -> list[Series]:
    """Draw `total` faults of these `kinds` from `seed`, and group them into series.

    In each round, each kind meets each phase that it can. The rounds alternate between the plain
    and the accelerated path.
    """
    rng = Random(seed)
    cells = [(kind, phase) for kind in kinds for phase in KINDS[kind]]
    rng.shuffle(cells)
    groups: dict[tuple[bool, int, bool], list[Fault]] = {}
    for number in range(total):
        round_number, index = divmod(number, len(cells))
        kind, phase = cells[index]
        accelerate = (round_number + index) % 2 == 1
        is_exact = kind not in _INEXACT and rng.random() < 0.85
        ranks = _RANKS_NEEDED.get(kind) or (2 if rng.random() < 0.35 else 1)
        fault = Fault(kind, phase, rng.getrandbits(32))
        groups.setdefault((accelerate, ranks, is_exact), []).append(fault)
    series = []
    for conditions, faults in groups.items():
        rng.shuffle(faults)
        for first in range(0, len(faults), _FAULTS_PER_SERIES):
            setup = Setup(rng.choice(("librispeech", "custom")), *conditions)
            series.append((setup, tuple(faults[first : first + _FAULTS_PER_SERIES])))
    rng.shuffle(series)
    return [Series(number, *each) for number, each in enumerate(series)]
