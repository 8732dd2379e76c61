"""A rank's learned memory limits: finding them at the start, and keeping them in checkpoints."""

import logging
import math
import time
from typing import Any

import torch

from asr_core.batching.batcher import Ladder
from asr_core.batching.probes import preflight
from asr_core.data.reader import Reader
from asr_core.evaluation.evaluator import Evaluator
from asr_core.run.rank import Rank
from asr_core.trainer.learner import Learner

log = logging.getLogger(__name__)
_PLACE = "the preflight"
_DEATHS_BEFORE_SKIPPING = 2


class Limits:
    def __init__(self, rank: Rank, learner: Learner, ladder: Ladder, evaluator: Evaluator) -> None:
        self._rank = rank
        self._ladders = {"train": ladder, "dev": evaluator.ladder}
        self._conditions = {  # what was learned under others does not hold
            "device": rank.device.type,
            "capacity_mb": rank.memory.capacity_mb,
            "precision": rank.cfg.precision,
            "gradients": learner.gradients.flat.numel(),
            "threads": torch.get_num_threads(),
        }

    def state_dict(self) -> dict[str, Any]:
        budgets = {name: ladder.budget.state_dict() for name, ladder in self._ladders.items()}
        return {"conditions": self._conditions, **budgets}

    def load_state_dict(self, by_rank: list[dict[str, Any]]) -> None:
        state = by_rank[self._rank.group.rank % len(by_rank)]
        if state["conditions"] == self._conditions:
            for name, ladder in self._ladders.items():
                ladder.budget.load_state_dict(state[name])

    def preflight(self, train_reader: Reader, dev_reader: Reader) -> None:
        """Probe the worst cases, unless a resume has brought the limits along."""
        rank, train, started = self._rank, self._ladders["train"], time.monotonic()
        if train.budget.largest_fitted:
            return
        if rank.guard.deaths(_PLACE) >= _DEATHS_BEFORE_SKIPPING:
            rank.report("preflight", "Earlier starts have died in the preflight, so it is skipped.")
            return
        rank.guard.enter(_PLACE, rank.tick)
        slowest = min(train_reader.augmentation.speeds)
        preflight(rank, train, train_reader, slowest=slowest, training=True)
        preflight(rank, self._ladders["dev"], dev_reader, training=False)
        rank.guard.leave()
        rank.guard.passed(_PLACE)
        split = f"; micro-batches of up to about {train.limit:.0f} s" * math.isfinite(train.limit)
        log.info(
            f"Preflight passed in {time.monotonic() - started:.1f} s, at a peak of "
            f"{rank.memory.take_peak_mb():.0f} MB{split}"
        )
