"""Putting a trainer together, from a checkpoint or from scratch."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr_core import files
from asr_core.batching.batcher import Ladder
from asr_core.batching.limits import Limits
from asr_core.batching.probes import make_probe, shortest_item
from asr_core.batching.share import SetAside, start_workers
from asr_core.batching.tolerance import check_share
from asr_core.checkpoint import format as layout
from asr_core.checkpoint.origin import Origin, find_origin
from asr_core.checkpoint.source import source_files
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.writer import Writer
from asr_core.config import RunConfig, to_yaml
from asr_core.data.augment import Augmentation
from asr_core.data.features import FeatureExtractor
from asr_core.data.manifest import Manifest
from asr_core.data.plan import Plan
from asr_core.data.prepare import TrainingData
from asr_core.data.reader import Reader
from asr_core.errors import Refused
from asr_core.evaluation.evaluator import Evaluator
from asr_core.layers import SpeechModel
from asr_core.layers.speech_model import LATE_STEP, building_for
from asr_core.optim import precision
from asr_core.records.journal import Records
from asr_core.run import crashes
from asr_core.run.rank import Rank
from asr_core.tokenizer import Tokenizer
from asr_core.trainer import restore
from asr_core.trainer.backward import Backward
from asr_core.trainer.learner import Learner, Objective, build_learner
from asr_core.trainer.saver import Saver, compare_weights
from asr_core.trainer.state import RunState
from asr_core.trainer.trainer import Feed, Trainer

log = logging.getLogger(__name__)
RANKS_FOLDER = ".ranks"


class Recipe(NamedTuple):
    build_model: Callable[[int], SpeechModel]
    build_objective: Callable[[TrainingData], Objective]
    build_tokenizer: Callable[[], Tokenizer | None]


def make_reader(
    cfg: RunConfig, manifest: Manifest, tokenizer: Tokenizer, augmentation: Augmentation
) -> Reader:
    extractor = FeatureExtractor(cfg.features)
    return Reader(manifest, extractor, tokenizer, augmentation, cfg.seed, cfg.data.io_retry_seconds)


def assemble(
    rank: Rank,
    records: Records,
    data: TrainingData,
    recipe: Recipe,
) -> tuple[Trainer, RunState]:
    """The run's records and checkpoints are left as they are until every check has passed."""
    cfg, group, store = rank.cfg, rank.group, Store(Path(rank.cfg.exp_dir))
    left_out = [SetAside(k, "unreadable", v["reason"]) for k, v in data.train.unreadable.items()]
    check_share(left_out, len(data.train) + len(left_out), cfg.train.max_set_aside)
    origin = _agree_on_origin(rank, store)
    goes_on = origin.checkpoint if origin.kind != "finetune" else None
    so_far = goes_on.config["precision"] if goes_on else None
    cfg.precision = precision.for_training(cfg.precision, so_far, group)
    speeds = data.augmentation.speeds
    plan = Plan(data.train, seed=cfg.seed, batch_seconds=cfg.train.batch_seconds, speeds=speeds)
    tokenizer = group.together(
        rank.unhurried(lambda: restore.choose_tokenizer(cfg, origin, data, recipe.build_tokenizer))
    )
    restore.check_compatible(cfg, origin, plan.identity)

    objective = group.together(
        rank.unhurried(lambda: recipe.build_objective(replace(data, tokenizer=tokenizer)))
    )

    # Workers and threads come before the cap and the model.
    reader = make_reader(cfg, data.train, tokenizer, data.augmentation)
    dev_reader = make_reader(cfg, data.dev, tokenizer, Augmentation())
    workers = start_workers(rank, [reader, dev_reader])
    writer = Writer(store, cfg.checkpoint)
    rank.callback(writer.close)
    build_model = building_for(origin.checkpoint.folder if origin.checkpoint else None)(
        recipe.build_model
    )
    build = partial(build_model, len(tokenizer))
    learner = group.together(rank.unhurried(lambda: build_learner(rank, build, objective)))
    state = RunState(plan.identity, origin.requests, _run_id(origin, store))
    load = partial(restore.restore, rank, origin, learner, state, tokenizer, build_model)
    events = group.together(rank.unhurried(load))
    compare_weights(rank, learner, "at the start")
    _introduce(rank, learner, tokenizer, workers.count)
    _open_records(rank, records, store, origin, state.progress.step, events)
    if origin.kind != "resume":
        for each in left_out:
            records.set_aside(state.progress.step, each)

    probe = make_probe(learner.model, reader, Backward(rank, learner, LATE_STEP, None).compute)
    ladder = Ladder(rank, probe, shortest_item(data.train))
    evaluator = Evaluator(rank, learner.model, dev_reader, workers, objective)
    limits = Limits(rank, learner, ladder, evaluator)
    if origin.kind == "resume" and origin.checkpoint:
        limits.load_state_dict(origin.checkpoint.state["memory"])
    if cfg.memory.preflight and not state.progress.is_finished(cfg.train):
        group.together(lambda: limits.preflight(reader, dev_reader))

    attachments = {layout.CONFIG: to_yaml(cfg).encode(), layout.TOKENIZER: tokenizer.model}
    attachments |= source_files(learner.model, recipe.build_model) | learner.model.attachments()
    saver = Saver(rank, learner, state, writer, attachments, limits.state_dict)
    if origin.kind == "resume":
        saver.mark_saved()
    feed = Feed(plan, reader, workers)
    trainer = Trainer(
        rank, learner, state, feed, ladder=ladder, evaluator=evaluator, saver=saver, records=records
    )
    return trainer, state


def _agree_on_origin(rank: Rank, store: Store) -> Origin:
    """Each rank verifies the checkpoints for itself, as it sees them."""
    group = rank.group
    group.from_main(store.tidy)
    origin = group.together(rank.unhurried(lambda: find_origin(store, rank.cfg.checkpoint)))
    seen = group.gather(origin.checkpoint and (origin.checkpoint.step, origin.checkpoint.digest))
    if len(set(seen)) > 1:
        steps = [each and each[0] for each in seen]
        raise Refused(
            f"The ranks see different checkpoints (by rank, steps {steps}). exp_dir must be on a "
            "file system that all of them share."
        )
    return origin


def _run_id(origin: Origin, store: Store) -> str | None:
    """A start from another run's checkpoint is a new run, not to be averaged with that one."""
    checkpoint = origin.checkpoint
    if checkpoint and checkpoint.folder.parent.resolve() == store.folder.resolve():
        return checkpoint.state.get("run")
    return uuid.uuid4().hex


def _introduce(rank: Rank, learner: Learner, tokenizer: Tokenizer, workers: int) -> None:
    cfg, count = rank.cfg, sum(param.numel() for param in learner.model.parameters())
    log.info(
        f"{count / 1e6:.2f} M parameters, {len(tokenizer)} tokens, {cfg.optim.name} with "
        f"{cfg.schedule.name}, {cfg.train.batch_seconds:g} s an update; {cfg.precision} on "
        f"{rank.group.size} x {rank.device.type}, {torch.get_num_threads()} threads and "
        f"{workers} loader workers each; writing to {cfg.exp_dir}"
    )


def _open_records(
    rank: Rank,
    records: Records,
    store: Store,
    origin: Origin,
    step: int,
    events: list[dict[str, Any]],
) -> None:
    exp_dir = Path(rank.cfg.exp_dir)

    def open_on_main() -> dict[str, Any]:
        files.write_text(exp_dir / "config.yaml", to_yaml(rank.cfg))
        records.open(step)
        for path, problem in (origin.damaged | origin.damaged_source).items():
            kept = store.set_apart(path) if path in origin.damaged else path
            message = f"{path} is damaged ({problem}), and is passed over. It is kept as {kept}."
            records.event(step, event="damaged_checkpoint", message=message)
        history, incidents = crashes.review(exp_dir, exp_dir / RANKS_FOLDER)
        for event in (*events, *incidents):
            records.event(step, **event)
        return history

    history = rank.group.from_main(open_on_main)
    rank.guard.open(exp_dir, exp_dir / RANKS_FOLDER, rank.group.rank, history)
