"""Putting a trainer together, from a checkpoint or from scratch."""

import logging
import math
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asr_core import files
from asr_core.batching.batcher import Batcher
from asr_core.batching.limits import Limits
from asr_core.batching.preflight import preflight
from asr_core.batching.sets import Batchers, make_reader
from asr_core.batching.share import SetAside, start_workers
from asr_core.batching.tolerance import check_share
from asr_core.checkpoint import format as layout
from asr_core.checkpoint.config import CheckpointConfig
from asr_core.checkpoint.origin import Origin, find_origin
from asr_core.checkpoint.source import source_files
from asr_core.checkpoint.store import Store, passed_over
from asr_core.checkpoint.writer import Writer
from asr_core.config import RunConfig, to_yaml
from asr_core.data.augment import Augmentation
from asr_core.data.plan import Plan
from asr_core.data.prepare import TrainingData
from asr_core.distributed.group import Group
from asr_core.errors import Refused, require
from asr_core.evaluation.validation import Measure, validate
from asr_core.layers.speech_model import SpeechModel, building_for
from asr_core.losses.loss import Objective
from asr_core.optim import precision
from asr_core.optim.optimization import Optimization
from asr_core.records.journal import Records
from asr_core.records.timing import Adviser
from asr_core.run import crashes as crash_notes
from asr_core.run.clock import DeviceClock
from asr_core.run.crashes import CrashLog
from asr_core.run.fitting import under_the_cap
from asr_core.run.incidents import Incidents
from asr_core.run.memory import Memory
from asr_core.run.pulse import RANKS_FOLDER, Pulse
from asr_core.seeds import derive_seed
from asr_core.tokenizer import Tokenizer
from asr_core.trainer import restore
from asr_core.trainer.backward import Backward
from asr_core.trainer.reporter import Reporter
from asr_core.trainer.saver import Saver, compare_weights, contents_of
from asr_core.trainer.state import RunState
from asr_core.trainer.trainer import Trainer
from asr_core.trainer.transaction import Transaction

log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    build_model: Callable[[int], SpeechModel]
    build_objective: Callable[[TrainingData], Objective]
    build_tokenizer: Callable[[], Tokenizer | None]


def assemble(
    cfg: RunConfig,
    recipe: Recipe,
    data: TrainingData,
    stack: ExitStack,
    *,
    group: Group,
    memory: Memory,
    pulse: Pulse,
    crashes: CrashLog,
    incidents: Incidents,
    records: Records,
    started: float,
) -> tuple[Trainer, RunState]:
    """The run's records and checkpoints are left as they are until every check has passed."""
    exp_dir, store = Path(cfg.exp_dir), Store(Path(cfg.exp_dir))
    left_out = [SetAside(k, "unreadable", v["reason"]) for k, v in data.train.unreadable.items()]
    check_share(left_out, len(data.train) + len(left_out), cfg.train.max_set_aside)
    origin = _agree_on_origin(group, store, cfg.checkpoint)
    goes_on = origin.checkpoint if origin.kind != "finetune" else None
    so_far = goes_on.config["precision"] if goes_on else None
    cfg.precision = precision.for_training(cfg.precision, so_far, group)
    speeds = data.augmentation.speeds
    plan = Plan(data.train, seed=cfg.seed, batch_seconds=cfg.train.batch_seconds, speeds=speeds)
    choose = partial(restore.choose_tokenizer, cfg, origin, data, recipe.build_tokenizer)
    tokenizer = group.together_untimed(choose)
    restore.check_compatible(cfg, origin, plan.identity)
    data = replace(data, tokenizer=tokenizer)
    objective = group.together_untimed(lambda: recipe.build_objective(data))

    # Workers and threads come before the cap and the model.
    reader = make_reader(cfg, data.train, tokenizer, data.augmentation)
    dev_reader = make_reader(cfg, data.dev, tokenizer, Augmentation())
    count, timeout = cfg.data.num_workers, cfg.distributed.timeout_seconds
    workers = start_workers([reader, dev_reader], count, timeout, group, memory)
    stack.enter_context(closing(workers))
    writer = stack.enter_context(closing(Writer(store, cfg.checkpoint)))
    clock = stack.enter_context(closing(DeviceClock.of(group.device)))

    folder = origin.checkpoint.folder if origin.checkpoint else None
    build_model = building_for(folder)(recipe.build_model)
    build = partial(build_model, len(tokenizer))
    model, optimization = group.together_untimed(lambda: _allocate(cfg, build, memory))
    state = RunState(plan.identity, origin.requests, _run_id(origin, store))
    load = partial(restore.restore, cfg, origin, model, optimization, state, tokenizer, build_model)
    events = group.together_untimed(load)
    compare = partial(compare_weights, group, dict(model.named_parameters()))
    compare("at the start")
    _introduce(cfg, model, tokenizer, group, workers.count)
    step = state.progress.step
    history = group.from_main(lambda: _open_records(records, to_yaml(cfg), origin, step, events))
    crashes.open(exp_dir, exp_dir / RANKS_FOLDER, group.rank, history)
    if origin.kind != "resume":
        for each in left_out:
            records.set_aside(step, *each)

    backward = Backward(
        model, objective, optimization, clock, memory, precision=cfg.precision, seed=cfg.seed
    )
    measure = Measure(model, objective, tokenizer, cfg.precision, group.device)
    batchers = Batchers(cfg, workers, group, memory, crashes, pulse.tick, incidents.report)
    train = batchers.for_training(reader, model, backward.probe)
    dev = batchers.for_evaluation(dev_reader, model, measure)
    limits = _limits(train, dev, memory, optimization, cfg.precision)
    if origin.kind == "resume" and origin.checkpoint:
        by_rank = origin.checkpoint.state["memory"]
        limits.load_state_dict(by_rank[group.rank % len(by_rank)])
    if cfg.memory.preflight and not state.progress.is_finished(cfg.train):
        group.together(
            lambda: preflight(
                train,
                dev,
                share_seconds=cfg.train.batch_seconds / group.size,
                max_set_aside=cfg.train.max_set_aside,
                memory=memory,
                crashes=crashes,
                report=incidents.report,
            )
        )

    attachments = {layout.CONFIG: to_yaml(cfg).encode(), layout.TOKENIZER: tokenizer.model}
    attachments |= source_files(model, recipe.build_model) | model.attachments()
    saver = Saver(
        writer,
        state,
        partial(contents_of, model, optimization, attachments),
        limits,
        compare=compare,
        group=group,
        may_copy=memory.host_is_free,
        alive=pulse.alive,
        report=incidents.report,
    )
    if origin.kind == "resume":
        saver.mark_saved()
    adviser = Adviser(group.device, workers.count, group.cores, group.size)
    reporter = Reporter(records, adviser, data.train, cfg.train, group, incidents, memory)
    stack.enter_context(closing(reporter))
    shared: dict[str, Any] = {"group": group, "crashes": crashes}
    trainer = Trainer(
        model,
        state,
        cfg.train,
        plan=plan,
        loader=train.loader,
        begin=partial(
            Transaction,
            backward,
            train,
            clip_norm=cfg.train.clip_norm,
            tick=pulse.tick,
            report=incidents.report,
            **shared,
        ),
        validate=partial(validate, measure, dev, cfg.data.dev_name, **shared),
        saver=saver,
        reporter=reporter,
        deadline=started + 60 * (cfg.train.max_minutes or math.inf),
        **shared,
    )
    return trainer, state


def _agree_on_origin(group: Group, store: Store, config: CheckpointConfig) -> Origin:
    """Each rank verifies the checkpoints for itself, as it sees them."""
    group.from_main(store.tidy)
    origin = group.together_untimed(lambda: find_origin(store, config))
    seen = group.gather(origin.checkpoint and (origin.checkpoint.step, origin.checkpoint.digest))
    if len(set(seen)) > 1:
        steps = [each and each[0] for each in seen]
        raise Refused(
            f"The ranks see different checkpoints (by rank, steps {steps}). exp_dir must be on a "
            "file system that all of them share."
        )
    return origin


def _allocate(
    cfg: RunConfig, build: Callable[[], SpeechModel], memory: Memory
) -> tuple[SpeechModel, Optimization]:
    """All that lasts, under the cap, so that later only activations can fail to fit."""
    with under_the_cap(memory, build, copies=4 + cfg.optim.amsgrad):
        torch.manual_seed(derive_seed(cfg.seed, "weights"))
        model = build().to(memory.device)
        optimization = Optimization(model, cfg.optim, cfg.schedule, cfg.precision)
    rate = cfg.features.sampling_rate
    expected = f"{model.sampling_rate}, the rate that the model was trained on"
    require(model.sampling_rate in (None, rate), "features.sampling_rate", rate, expected)
    if any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in model.modules()):
        log.warning("The model has BatchNorm, so splitting a batch will change its gradient.")
    return model, optimization


def _run_id(origin: Origin, store: Store) -> str | None:
    """A start from another run's checkpoint is a new run, not to be averaged with that one."""
    checkpoint = origin.checkpoint
    if checkpoint and checkpoint.folder.parent.resolve() == store.folder.resolve():
        return checkpoint.state.get("run")
    return uuid.uuid4().hex


def _introduce(
    cfg: RunConfig, model: SpeechModel, tokenizer: Tokenizer, group: Group, workers: int
) -> None:
    count = sum(param.numel() for param in model.parameters())
    log.info(
        f"{count / 1e6:.2f} M parameters, {len(tokenizer)} tokens, {cfg.optim.name} with "
        f"{cfg.schedule.name}, {cfg.train.batch_seconds:g} s an update; {cfg.precision} on "
        f"{group.size} x {group.device.type}, {torch.get_num_threads()} threads and "
        f"{workers} loader workers each; writing to {cfg.exp_dir}"
    )


def _open_records(
    records: Records, config: str, origin: Origin, step: int, events: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns the history of crashes."""
    exp_dir = records.exp_dir
    files.write_text(exp_dir / "config.yaml", config)
    records.open(step)
    for path, problem in (origin.damaged | origin.damaged_source).items():
        kept = Store(exp_dir).set_apart(path) if path in origin.damaged else path
        message = f"{passed_over(path, problem)} It is kept as {kept}."
        records.event(step, event="damaged_checkpoint", message=message)
    history, incidents = crash_notes.review(exp_dir, exp_dir / RANKS_FOLDER)
    for event in (*events, *incidents):
        records.event(step, **event)
    return history


def _limits(
    train: Batcher, dev: Batcher, memory: Memory, optimization: Optimization, precision: str
) -> Limits:
    conditions = {
        "device": memory.device.type,
        "capacity_mb": memory.capacity_mb,
        "precision": precision,
        "gradients": optimization.gradients.flat.numel(),
        "threads": torch.get_num_threads(),
    }
    return Limits({"train": train.budget, "dev": dev.budget}, conditions)
