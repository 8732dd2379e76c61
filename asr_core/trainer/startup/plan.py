"""What a start begins from: a checkpoint or scratch, its data, its plan and its tokenizer."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from asr_core.batching.share import SetAside
from asr_core.batching.tolerance import check_share
from asr_core.checkpoint.ranking import Ranking
from asr_core.checkpoint.store import Store
from asr_core.config import RunConfig
from asr_core.data import upgrade
from asr_core.data.load.mix import Mix
from asr_core.data.load.plan import Plan
from asr_core.data.prepare import dataset_records
from asr_core.data.prepare.preparation import (
    TrainingData,
    forget_utterances,
    match_initial_datasets,
    records_of,
)
from asr_core.distributed.group import Group
from asr_core.errors import Refused, require
from asr_core.features.extractor import FeatureExtractor
from asr_core.models.saved import building_for
from asr_core.optim import precision
from asr_core.system import processes
from asr_core.trainer.recipe import Recipe
from asr_core.trainer.startup import imported, restore, vocabulary
from asr_core.trainer.startup.data_change import DataChange, find_data_change
from asr_core.trainer.startup.origin import Origin, find_origin
from asr_core.trainer.state import RunState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartupPlan:
    origin: Origin
    plan: Plan
    data: TrainingData  # with the tokenizer that the weights need
    left_out: list[SetAside]
    state: RunState
    data_change: DataChange
    extractor: FeatureExtractor


def resolve_startup(
    cfg: RunConfig, recipe: Recipe, prepare_data: Callable[[], TrainingData], group: Group
) -> StartupPlan:
    """All that can be decided and checked without the model. This settles parts of `cfg` too."""
    store = Store(Path(cfg.exp_dir))
    origin = _agree_on_origin(group, store, cfg)
    goes_on = origin.goes_on
    if origin.imported:
        imported.check_settings(cfg, origin.imported, keeps_step=origin.kind == "restore")
    group.together_untimed(
        lambda: vocabulary.follow_vocabulary(cfg, origin, recipe.build_tokenizer)
    )
    data = _agree_on_sets(group, prepare_data, group.from_main(lambda: _begun_with(cfg, origin)))
    left_out = [SetAside(k, "unreadable", v["reason"]) for k, v in data.train.unreadable.items()]
    check_share(left_out, len(data.train) + len(left_out), cfg.train.max_set_aside)
    so_far = goes_on.config["precision"] if goes_on else None
    cfg.precision = precision.for_training(cfg.precision, so_far, group)
    if cfg.train.accelerate is None:
        cfg.train.accelerate = goes_on.config["train"]["accelerate"] if goes_on else False
    recorded = records_of(data)
    dev_set = recorded["dev"].fingerprint if recorded else data.dev.fingerprint
    with group.untimed():
        change = group.from_main(partial(find_data_change, cfg, origin, data, dev_set))
    keeps_ranking = "reset_meters" not in origin.resets and (change.is_idle or not change.rate)
    if cfg.train.best_by == "auto" and goes_on and keeps_ranking:
        cfg.train.best_by = Ranking.of(goes_on.state).by
    if mix := Mix(data.train, cfg.data.train, cfg.data.weights) if cfg.data.weights else None:
        log.info(mix)
    speeds, seconds = data.augmentation.speeds, cfg.train.batch_seconds
    plan = Plan(
        data.train,
        seed=cfg.seed,
        batch_seconds=seconds,
        speeds=speeds,
        mix=mix,
        crop_seconds=data.train.crop_seconds,
    )
    choose = partial(restore.choose_tokenizer, cfg, origin, data, recipe.build_tokenizer)
    data = replace(data, tokenizer=group.together_untimed(choose))
    if data.tokenizer:
        vocabulary.require_spelling(origin, data.train, data.tokenizer)
    restore.check_compatible(cfg, origin, plan.identity, change)
    has_weights = cfg.decode.weights != "ema" or bool(cfg.train.ema_decay)
    require(has_weights, "decode.weights", "ema", "raw or null without train.ema_decay")
    if group.is_main and not change.is_idle:
        dataset_records.write_records(Path(cfg.exp_dir), data.train.fingerprint, recorded)
    state = RunState(plan.identity, origin.requests, _run_id(origin, store), cfg.train.best_by)
    state.dev_set = dev_set
    with building_for(origin.checkpoint.folder if origin.checkpoint else None):
        extractor = group.together_untimed(recipe.build_features)
    return StartupPlan(origin, plan, data, left_out, state, change, extractor)


def _agree_on_origin(group: Group, store: Store, cfg: RunConfig) -> Origin:
    """Each rank verifies the checkpoints for itself, as it sees them."""
    group.from_main(store.tidy)
    origin = group.together_untimed(lambda: find_origin(store, cfg.checkpoint, cfg.text))
    seen = group.gather(origin.checkpoint and (origin.checkpoint.step, origin.checkpoint.digest))
    if len(set(seen)) > 1:
        steps = [each and each[0] for each in seen]
        raise Refused(
            f"The ranks see different checkpoints (by rank, steps {steps}). exp_dir must be on a "
            "file system that all of them share."
        )
    return origin


def _begun_with(cfg: RunConfig, origin: Origin) -> dataset_records.InitialDatasets | None:
    """None if this start is to take the data as it is today."""
    if not origin.goes_on:
        return None
    prepared_dir = Path(cfg.data.prepared_dir)
    return upgrade.read_initial_datasets(
        origin.goes_on, Path(cfg.exp_dir), prepared_dir, origin.resets
    )


def _agree_on_sets(
    group: Group,
    prepare_data: Callable[[], TrainingData],
    run: dataset_records.InitialDatasets | None,
) -> TrainingData:
    """Audio may come or go between one rank's look and another's, so all take the first one's."""
    stoppable = processes.handling_signals
    with dataset_records.using_initial_datasets(run):
        given = group.together_untimed(stoppable(at_once=True)(prepare_data))
    # Nothing to do, unless the recipe has prepared its data beforehand.
    own = group.together_untimed(
        stoppable(at_once=True)(partial(match_initial_datasets, given, run))
    )
    first = group.from_main(
        lambda: dataset_records.InitialDatasets(own.train.fingerprint, records_of(own))
    )
    agreed = group.together_untimed(
        stoppable(at_once=True)(partial(match_initial_datasets, own, first))
    )
    for each in (given, own, agreed):
        forget_utterances(each)
    return agreed


def _run_id(origin: Origin, store: Store) -> str | None:
    """A start from another run's checkpoint is a new run, not to be averaged with that one."""
    checkpoint = origin.checkpoint
    if checkpoint and checkpoint.folder.parent.resolve() == store.folder.resolve():
        return checkpoint.state["run"]
    return uuid.uuid4().hex
