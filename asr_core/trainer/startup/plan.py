"""Everything that a start decides before it builds the model: checkpoint, data and tokenizer."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from asr_core.batching.share import SetAside
from asr_core.batching.tolerance import check_set_aside_fraction
from asr_core.checkpoint.custom_state import Stateful
from asr_core.checkpoint.format import CODEC, DESCRIPTION, ImportedCheckpoint
from asr_core.checkpoint.ranking import Ranking
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.tensors import format_names
from asr_core.config import RunConfig, differences
from asr_core.data import upgrade
from asr_core.data.load.mix import Mix
from asr_core.data.load.plan import Plan
from asr_core.data.manifest import Manifest
from asr_core.data.prepare import dataset_records
from asr_core.data.prepare.preparation import (
    TrainingData,
    forget_utterances,
    get_dataset_records,
    match_initial_datasets,
    warn_of_characters,
)
from asr_core.distributed.group import Group
from asr_core.errors import Refused, require
from asr_core.evaluation.validation import Validation
from asr_core.features.extractor import FeatureExtractor
from asr_core.losses.loss import Loss
from asr_core.models.base import SpeechModel
from asr_core.models.saved import building_for, load_tokenizer
from asr_core.models.vocabulary import follow_case
from asr_core.optim import precision
from asr_core.optim.optimization import BuildOptimizer
from asr_core.optim.schedules import Factor
from asr_core.system import processes
from asr_core.tokenizer import UNKNOWN, Tokenizer
from asr_core.trainer.startup import restore
from asr_core.trainer.startup.data_change import DataChange, find_data_change
from asr_core.trainer.startup.origin import Origin, find_origin
from asr_core.trainer.state import RunState

log = logging.getLogger(__name__)

# Accents or punctuation that a head lacks make up about 3 % of a text; another alphabet far more.
_MAX_UNKNOWN_SHARE = 0.05
_MAX_LISTED = 20


@dataclass(frozen=True)
class Recipe:
    """The functions that a recipe hands to the trainer. `start_training` describes each."""

    build_model: Callable[[int], SpeechModel]
    build_loss: Callable[[TrainingData], Callable[..., Loss]]
    build_tokenizer: Callable[[], Tokenizer | None]
    build_optimizer: BuildOptimizer | None
    schedule: Factor | None
    build_state: Callable[[Any], Mapping[str, Stateful]] | None
    build_validation: Callable[[TrainingData], Validation] | None
    build_features: Callable[[], FeatureExtractor]


@dataclass(frozen=True)
class StartupPlan:
    """The decisions of `resolve_startup`, on which all ranks agree."""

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
    """Decide and check all that needs no model, on all ranks together.

    Args:
        cfg: The run's settings. Those that are left to the start, such as precision=auto, are
            filled in.
        recipe: The recipe's functions, of which those for the tokenizer and the features are
            called.
        prepare_data: Returns the recipe's data.
        group: The ranks.
    """
    store = Store(Path(cfg.exp_dir))
    origin = _agree_on_origin(group, store, cfg)
    continued = origin.continued
    if origin.imported:
        _check_imported(cfg, origin.imported, keeps_step=origin.kind == "restore")
    group.run_on_all_untimed(lambda: _follow_vocabulary_case(cfg, origin, recipe.build_tokenizer))
    initial = group.run_on_main(lambda: _read_initial_datasets(cfg, origin))
    data = _agree_on_sets(group, prepare_data, initial)
    unreadable = data.train.unreadable.items()
    left_out = [SetAside(name, "unreadable", details["reason"]) for name, details in unreadable]
    check_set_aside_fraction(left_out, len(data.train) + len(left_out), cfg.train.max_set_aside)
    earlier_precision = continued.config["precision"] if continued else None
    cfg.precision = precision.for_training(cfg.precision, earlier_precision, group)
    if cfg.train.accelerate is None:
        cfg.train.accelerate = continued.config["train"]["accelerate"] if continued else "auto"
    recorded = get_dataset_records(data)
    dev_set = recorded["dev"].fingerprint if recorded else data.dev.fingerprint
    with group.untimed():
        change = group.run_on_main(partial(find_data_change, cfg, origin, data, dev_set))
    keeps_ranking = "reset_meters" not in origin.resets and (change.is_idle or not change.rate)
    if cfg.train.best_by == "auto" and continued and keeps_ranking:
        cfg.train.best_by = Ranking.from_state(continued.state).by
    mix = None
    if cfg.data.weights:
        mix = Mix(data.train, cfg.data.train, cfg.data.weights)
        log.info(mix)
    plan = Plan(
        data.train,
        seed=cfg.seed,
        batch_seconds=cfg.train.batch_seconds,
        speeds=data.augmentation.speeds,
        mix=mix,
        crop_seconds=data.train.crop_seconds,
    )
    choose = partial(_choose_tokenizer, cfg, origin, data, recipe.build_tokenizer)
    data = replace(data, tokenizer=group.run_on_all_untimed(choose))
    if data.tokenizer:
        _require_coverage(origin, data.train, data.tokenizer)
    restore.check_compatible(cfg, origin, plan.identity, change)
    has_weights = cfg.decode.weights != "ema" or bool(cfg.train.ema_decay)
    require(has_weights, "decode.weights", "ema", "raw or null without train.ema_decay")
    if group.is_main and not change.is_idle:
        dataset_records.write_records(Path(cfg.exp_dir), data.train.fingerprint, recorded)
    run_id = group.run_on_main(lambda: _choose_run_id(origin, store))  # Any rank may have to save.
    state = RunState(plan.identity, origin.requests, run_id, cfg.train.best_by)
    state.dev_set = dev_set
    with building_for(origin.checkpoint.folder if origin.checkpoint else None):
        extractor = group.run_on_all_untimed(recipe.build_features)
    return StartupPlan(origin, plan, data, left_out, state, change, extractor)


def _agree_on_origin(group: Group, store: Store, cfg: RunConfig) -> Origin:
    """Have each rank verify the checkpoints as it sees them, and refuse if they differ."""
    group.run_on_main(store.clean_up)
    origin = group.run_on_all_untimed(lambda: find_origin(store, cfg.checkpoint, cfg.text))
    checkpoint = origin.checkpoint
    seen = group.gather((checkpoint.step, checkpoint.digest) if checkpoint else None)
    if len(set(seen)) > 1:
        steps = [each[0] if each else None for each in seen]
        raise Refused(
            f"The ranks see different checkpoints (by rank, steps {steps}). exp_dir must be on a "
            "file system that all of them share."
        )
    return origin


def _read_initial_datasets(
    cfg: RunConfig, origin: Origin
) -> dataset_records.InitialDatasets | None:
    """Return the data that the run began with, or None if this start takes today's."""
    if not origin.continued:
        return None
    prepared_dir = Path(cfg.data.prepared_dir)
    return upgrade.read_initial_datasets(
        origin.continued, Path(cfg.exp_dir), prepared_dir, origin.resets
    )


def _agree_on_sets(
    group: Group,
    prepare_data: Callable[[], TrainingData],
    initial: dataset_records.InitialDatasets | None,
) -> TrainingData:
    """Prepare the data, and give all ranks the utterances that rank 0 has found.

    Audio files may come or go between one rank's look and another's.
    """

    def run_on_all(work: Callable[[], TrainingData]) -> TrainingData:
        return group.run_on_all_untimed(processes.catch_stop_signals(at_once=True)(work))

    with dataset_records.using_initial_datasets(initial):
        given = run_on_all(prepare_data)
    # This changes something only if the recipe has prepared its data beforehand.
    local = run_on_all(partial(match_initial_datasets, given, initial))
    first = group.run_on_main(
        lambda: dataset_records.InitialDatasets(local.train.fingerprint, get_dataset_records(local))
    )
    agreed = run_on_all(partial(match_initial_datasets, local, first))
    for each in (given, local, agreed):
        forget_utterances(each)
    return agreed


def _choose_run_id(origin: Origin, store: Store) -> str | None:
    """Return the run's id. A start from another run's checkpoint is a new run, with a new id.

    That keeps the checkpoints of the two from being averaged together.
    """
    checkpoint = origin.checkpoint
    if checkpoint and checkpoint.folder.parent.resolve() == store.folder.resolve():
        return checkpoint.state["run"]
    return uuid.uuid4().hex


def _check_imported(cfg: RunConfig, file: ImportedCheckpoint, *, keeps_step: bool) -> None:
    file.require_features(cfg.features.kind)
    last = cfg.train.max_steps
    if keeps_step and last is not None and last < file.step:
        raise Refused(
            f"{file} is at step {file.step}, which is past train.max_steps={last}. Raise that; or "
            "count from 0, with checkpoint.finetune_from_model in place of checkpoint.restore_file."
        )


def _follow_vocabulary_case(
    cfg: RunConfig, origin: Origin, build_tokenizer: Callable[[], Tokenizer | None]
) -> None:
    """Put `cfg.text` in the case of a pretrained head's vocabulary, before data is prepared."""
    checkpoint = origin.checkpoint
    if checkpoint is None:
        tokenizer = build_tokenizer()
        if tokenizer:
            follow_case(cfg.text, tokenizer)
        return
    has_head = checkpoint.has(DESCRIPTION) and bool(checkpoint.pieces) and not checkpoint.has(CODEC)
    if has_head and not origin.has_new_vocabulary(cfg.checkpoint):
        follow_case(cfg.text, checkpoint.tokenizer)


def _choose_tokenizer(
    cfg: RunConfig,
    origin: Origin,
    data: TrainingData,
    build_tokenizer: Callable[[], Tokenizer | None],
) -> Tokenizer | None:
    """Choose the tokenizer. Weights keep theirs on any corpus, unless its settings change."""
    checkpoint = origin.checkpoint
    if checkpoint is None or not checkpoint.pieces:
        # Such a model has the architecture that it was saved with, and no head to keep.
        is_described = checkpoint is not None and checkpoint.has(DESCRIPTION)
        tokenizer = data.tokenizer if is_described else (build_tokenizer() or data.tokenizer)
    elif data.tokenizer is None:
        tokenizer = load_tokenizer(checkpoint, build_tokenizer) if build_tokenizer() else None
    elif origin.has_new_vocabulary(cfg.checkpoint):
        tokenizer = data.tokenizer
    elif checkpoint.has(CODEC):  # The `tokenizer` settings play no part in it.
        tokenizer = load_tokenizer(checkpoint, build_tokenizer)
    else:
        tokenizer = checkpoint.tokenizer
        settings = {"tokenizer": asdict(cfg.tokenizer)}
        if not checkpoint.has(DESCRIPTION):  # Otherwise the case follows the vocabulary.
            settings["text"] = {"case": cfg.text.case}
        changes = differences(checkpoint.config, settings)
        if changes and tokenizer.pieces != data.tokenizer.pieces:
            if not cfg.checkpoint.partial_weights:
                flag = "new_vocabulary" if origin.kind == "finetune" else "partial_weights"
                raise Refused(
                    f"The tokenizer differs from that of {checkpoint} ({format_names(changes)}). "
                    f"Put the settings back, or set checkpoint.{flag}=true to start the layers "
                    "that depend on the vocabulary fresh."
                )
            tokenizer = data.tokenizer
    if tokenizer and (data.tokenizer is None or tokenizer.pieces != data.tokenizer.pieces):
        warn_of_characters("train", data.train, tokenizer)
    return tokenizer


def _require_coverage(origin: Origin, train: Manifest, tokenizer: Tokenizer) -> None:
    """Refuse a new run whose vocabulary lacks much of the text. A large set is sampled."""
    if origin.continued:
        return
    counts = Counter("".join(word for text in train.sample_texts() for word in text.split()))
    lacking = [x for x, _ in counts.most_common() if UNKNOWN in tokenizer.encode(x)]
    unknown = sum(counts[character] for character in lacking)
    if unknown <= _MAX_UNKNOWN_SHARE * counts.total():
        return
    source = "model.pretrained"
    remedy = "model.head=new"
    if origin.checkpoint:
        source = str(origin.checkpoint)
        remedy = "checkpoint.new_vocabulary=true (and model.head=new, if it is own)"
    raise Refused(
        f"The vocabulary of {source} cannot spell {unknown / counts.total():.0%} of the training "
        f"text's characters, which would be trained as <unk>: {' '.join(lacking[:_MAX_LISTED])}. "
        f"Set {remedy} to learn your text's own characters, or bring the text in line with "
        "text.case, text.punctuation and text.replace."
    )
