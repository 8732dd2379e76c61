"""Building and restoring the model and its optimizer, under the memory cap."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from asr_core.config import RunConfig
from asr_core.distributed.group import Group
from asr_core.errors import Refused, require
from asr_core.evaluation.code import recipe_code_digest
from asr_core.layers.freezing import unmark_unfrozen_later
from asr_core.layers.probing import PROBE_STEP
from asr_core.models.base import SpeechModel
from asr_core.models.compatibility import BuiltModel, describe_change
from asr_core.models.saved import building_for
from asr_core.optim.optimization import Optimization
from asr_core.run.fitting import ParameterCopies, build_under_cap
from asr_core.run.memory import MB, Memory
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.trainer.extra_state import ExtraState
from asr_core.trainer.startup import restore
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.startup.plan import Recipe, StartupPlan
from asr_core.trainer.train_state import TrainState

log = logging.getLogger(__name__)


class Allocation(NamedTuple):
    """The result of `allocate`."""

    train_state: TrainState
    events: list[dict[str, Any]]  # what was restored, reset and repaired
    sources: dict[str, bytes]  # the model's source files, as checkpoints store them


def allocate(
    cfg: RunConfig, recipe: Recipe, startup: StartupPlan, memory: Memory, group: Group
) -> Allocation:
    """Build and restore everything that stays in memory for the whole start.

    The weights come first, since an optimizer, an average or a teacher may start from them.

    Args:
        cfg: The run's settings.
        recipe: The recipe's functions.
        startup: The start's decisions. Its `state` is filled in place.
        memory: This rank's device and its cap.
        group: The ranks, among which the optimizer may be sharded.
    """
    origin = startup.origin
    tokenizer = startup.data.tokenizer
    device = memory.device
    folder = origin.checkpoint.folder if origin.checkpoint else None
    build_model = building_for(folder)(recipe.build_model)
    pieces = tokenizer.pieces if tokenizer else []
    build = partial(build_model, len(pieces))
    is_sharded = cfg.distributed.shard_optimizer and group.size > 1
    weight_copies = 2 if cfg.train.ema_decay else 1
    optimizer_moments = 3 if cfg.optim.amsgrad else 2
    copies = ParameterCopies(weight_copies, optimizer_moments, group.size, is_sharded)
    recipe_code = recipe_code_digest()
    with build_under_cap(memory, build, copies):
        candidate = BuiltModel.of(build(), recipe.build_model, asdict(cfg), startup.extractor)
        accepted = _check_model_change(cfg, origin, candidate)
        seed_all(derive_seed(cfg.seed, "weights"), device)
        model = build().to(device)
        _check_model(model, cfg.features.sampling_rate)
        unmark_unfrozen_later(model, partial(model.set_step, PROBE_STEP))
        weights = restore.restore_weights(cfg.checkpoint, origin, model, pieces, build_model)
        seed_all(derive_seed(cfg.seed, "state"), device)
        extra = ExtraState(recipe.build_state(model) if recipe.build_state else {}, device)
        optimization = Optimization(
            model,
            cfg.optim,
            cfg.schedule,
            precision=cfg.precision,
            ema_decay=cfg.train.ema_decay,
            build=recipe.build_optimizer,
            factor=recipe.schedule,
            shards=group if is_sharded else None,
        )
    memory.remedy = copies.remedy(optimization.gradients.flat.nbytes / MB)
    train_state = TrainState(model, optimization, extra)
    events = restore.restore_training_state(
        cfg, origin, weights, train_state, startup.state, startup.data_change
    )
    extra.check()  # This also refuses any state that a checkpoint could not hold.
    state = startup.state
    last_step = state.progress.planned_last_step(cfg.train, startup.plan)
    optimization.schedule.fit(last_step - state.progress.step)
    state.given = cfg.given.state_dict() if cfg.given else None
    state.recipe_code = recipe_code
    state.model_signature = candidate.signature
    if accepted:
        state.model_since_step = state.progress.step
        events.append({"event": "model_changed", "message": f"Accepted: {accepted}"})
    elif origin.continued:
        state.model_since_step = origin.continued.state["model_since_step"]
    return Allocation(train_state, events, candidate.sources)


def _check_model_change(cfg: RunConfig, origin: Origin, candidate: BuiltModel) -> str | None:
    """Refuse a change of the run's model, or else return the one that has been accepted."""
    checkpoint = origin.continued
    if checkpoint is None:
        return None
    change = describe_change(checkpoint, candidate)
    if change is None:
        change = restore.describe_feature_change(cfg, checkpoint)
    if change is None:
        return None
    if not cfg.checkpoint.accept_model_change:
        raise Refused(
            f"{change} Undo the change, train in another exp_dir, or set "
            "checkpoint.accept_model_change=true to go on with the changed model."
        )
    if origin.kind == "resume" and checkpoint.config["checkpoint"]["accept_model_change"]:
        raise Refused(
            f"{change} This run has used its checkpoint.accept_model_change=true already. Undo "
            f"the change, or accept it too by adding checkpoint.restore_file={checkpoint}."
        )
    return change


def _check_model(model: SpeechModel, rate: int) -> None:
    expected = f"{model.sampling_rate}, the rate that the model was trained on"
    require(model.sampling_rate in (None, rate), "features.sampling_rate", rate, expected)
    if any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in model.modules()):
        log.warning("The model has BatchNorm, so splitting a batch will change its gradient.")
