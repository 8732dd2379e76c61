"""The model with all that training it takes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from asr_core.data.batch import Batch
from asr_core.errors import Refused, require
from asr_core.layers import SpeechModel
from asr_core.losses import Loss
from asr_core.oom import is_out_of_memory
from asr_core.optim.build import build_optimizer
from asr_core.optim.gradients import Gradients
from asr_core.optim.precision import LossScale
from asr_core.optim.schedules import Schedule
from asr_core.records.timing import DeviceClock
from asr_core.run.memory import MB
from asr_core.run.rank import Rank
from asr_core.seeds import derive_seed

log = logging.getLogger(__name__)
Objective = Callable[[SpeechModel, Batch], Loss]


@dataclass
class Learner:
    model: SpeechModel
    objective: Objective
    gradients: Gradients
    optimizer: torch.optim.Optimizer
    schedule: Schedule
    scale: LossScale
    clock: DeviceClock


def build_learner(rank: Rank, build: Callable[[], SpeechModel], objective: Objective) -> Learner:
    """Allocate all that lasts, under the cap, so that later only activations can fail to fit."""
    cfg = rank.cfg
    with under_the_cap(rank, build, copies=4 + cfg.optim.amsgrad):
        torch.manual_seed(derive_seed(cfg.seed, "weights"))
        model = build().to(rank.device)
        gradients, optimizer = Gradients(model), build_optimizer(model, cfg.optim)
    rate = cfg.features.sampling_rate
    expected = f"{model.sampling_rate}, the rate that the model was trained on"
    require(model.sampling_rate in (None, rate), "features.sampling_rate", rate, expected)
    if any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in model.modules()):
        log.warning("The model has BatchNorm, so splitting a batch will change its gradient.")
    schedule = Schedule(cfg.schedule, cfg.optim.lr)
    clock = rank.enter_context(closing(DeviceClock.of(rank.device)))
    return Learner(
        model, objective, gradients, optimizer, schedule, LossScale(cfg.precision), clock
    )


@contextmanager
def under_the_cap(rank: Rank, build: Callable[[], SpeechModel], *, copies: int) -> Iterator[None]:
    """Around building a model and `copies` - 1 tensors like it: refuse one that does not fit."""
    rank.memory.apply_cap()
    baseline = rank.memory.used_mb()
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise _too_large(rank, build, baseline, copies=copies) from error
        raise


def _too_large(
    rank: Rank, build: Callable[[], SpeechModel], baseline: float, *, copies: int
) -> Refused:
    rank.memory.make_room_to_report()
    with torch.device("meta"):
        parameters = list(build().parameters())
    count, size = sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters) / MB
    state = f", or {copies * size:.0f} MB with gradients and optimizer state" * (copies > 1)
    return Refused(
        f"The model cannot fit on rank {rank.group.rank}: its {count / 1e6:.1f} M parameters take "
        f"{size:.0f} MB{state}, and {baseline:.0f} MB were in use already, of "
        f"{rank.memory.describe_limit()}. Free or allow more memory, or choose a smaller model."
    )
