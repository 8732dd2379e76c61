"""Which faults there are, and how they are dealt out to runs. It all follows from the seed."""

from dataclasses import dataclass
from itertools import count, islice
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
_NEED_TWO_RANKS = ("kill a rank", "freeze a rank")
_SPLIT_BATCHES = ("memory cap", "other ranks")
_FAULTS_IN_A_SERIES = 8


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    seed: int


@dataclass(frozen=True)
class Setup:
    recipe: str
    accelerate: bool
    ranks: int
    is_exact: bool  # with dropout, and no fault that splits a batch differently

    def __str__(self) -> str:
        path, style = ("plain", "accelerated")[self.accelerate], ("split", "exact")[self.is_exact]
        return f"{self.recipe}-{path}-{self.ranks}-{style}"


@dataclass(frozen=True)
class Series:
    """Faults that hit one run in turn. If it finishes before they are spent, another begins."""

    number: int
    setup: Setup
    faults: tuple[Fault, ...]


def deal(total: int, seed: int, kinds: list[str]) -> list[Series]:
    """Round after round, each kind meets each phase that it can, on either path in turn."""
    draw, cells = Random(seed), [(kind, phase) for kind in kinds for phase in KINDS[kind]]
    draw.shuffle(cells)
    turns = ((n + turn, cell) for turn in count() for n, cell in enumerate(cells))
    piles: dict[tuple[bool, int, bool], list[Fault]] = {}
    for turn, (kind, phase) in islice(turns, total):
        is_exact = kind not in _SPLIT_BATCHES and draw.random() < 0.85
        ranks = 2 if kind in _NEED_TWO_RANKS or draw.random() < 0.35 else 1
        fault = Fault(kind, phase, draw.getrandbits(32))
        piles.setdefault((bool(turn % 2), ranks, is_exact), []).append(fault)
    hands = []
    for conditions, pile in piles.items():
        draw.shuffle(pile)
        for first in range(0, len(pile), _FAULTS_IN_A_SERIES):
            setup = Setup(draw.choice(("librispeech", "custom")), *conditions)
            hands.append((setup, tuple(pile[first : first + _FAULTS_IN_A_SERIES])))
    draw.shuffle(hands)
    return [Series(number, *hand) for number, hand in enumerate(hands)]
