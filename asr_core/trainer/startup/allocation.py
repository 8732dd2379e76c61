"""Building and restoring all that lasts for a whole start, under the memory cap."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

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
from asr_core.run.fitting import Copies, under_the_cap
from asr_core.run.memory import MB, Memory
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.trainer.extra_state import ExtraState
from asr_core.trainer.recipe import Recipe
from asr_core.trainer.startup import restore
from asr_core.trainer.startup.origin import Origin
from asr_core.trainer.startup.plan import StartupPlan
from asr_core.trainer.train_state import TrainState

log = logging.getLogger(__name__)


def allocate(
    cfg: RunConfig, recipe: Recipe, beginning: StartupPlan, memory: Memory, group: Group
) -> tuple[TrainState, list[dict[str, Any]]]:
    """Build and restore all that lasts, under the cap; also return the events that say how.

    The weights come first, since an optimizer, an average or a teacher may start from them.
    """
    origin, tokenizer, device = beginning.origin, beginning.data.tokenizer, memory.device
    folder = origin.checkpoint.folder if origin.checkpoint else None
    build_model = building_for(folder)(recipe.build_model)
    pieces = tokenizer.pieces if tokenizer else []
    build = partial(build_model, len(pieces))
    if not beginning.extractor.is_spectral:  # Each waveform brings many new shapes.
        memory.avoid_onednn()
    is_sharded = cfg.distributed.shard_optimizer and group.size > 1
    copies = Copies(1 + bool(cfg.train.ema_decay), 2 + cfg.optim.amsgrad, group.size, is_sharded)
    recipe_code = recipe_code_digest()
    with under_the_cap(memory, build, copies):
        candidate = BuiltModel.of(build(), recipe.build_model, asdict(cfg), beginning.extractor)
        accepted = _check_sameness(cfg, origin, candidate)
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
    trained = TrainState(model, optimization, extra)
    events = restore.restore_the_rest(
        cfg, origin, weights, trained, beginning.state, beginning.data_change
    )
    extra.check()  # which also finds what no checkpoint could hold
    state = beginning.state
    state.given = cfg.given.state_dict() if cfg.given else None
    state.recipe_code = recipe_code
    state.model_signature = candidate.signature
    if accepted:
        state.model_since_step = state.progress.step
        events.append({"event": "model_changed", "message": f"Accepted: {accepted}"})
    elif origin.goes_on:
        state.model_since_step = origin.goes_on.state["model_since_step"]
    return trained, events


def _check_sameness(cfg: RunConfig, origin: Origin, candidate: BuiltModel) -> str | None:
    """Refuse a change of the run's model, or else return the one that has been accepted."""
    if (checkpoint := origin.goes_on) is None:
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
