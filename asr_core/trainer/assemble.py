"""Wiring a trainer. This is the one place that sees all its parts."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from asr_core.accelerate import deaths, front_end
from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.proof import Proof
from asr_core.accelerate.runner import Runner
from asr_core.batching.batcher import Batcher
from asr_core.batching.limits import Limits
from asr_core.batching.sets import Batchers, make_reader
from asr_core.batching.share import start_workers
from asr_core.checkpoint import format as layout
from asr_core.checkpoint.store import Store
from asr_core.checkpoint.writer import Writer
from asr_core.config import RunConfig, to_yaml
from asr_core.data.load.reader import Reader
from asr_core.data.prepare.preparation import TrainingData
from asr_core.distributed.group import Group
from asr_core.evaluation.rating import rate_of
from asr_core.evaluation.validation import ValidationStep, require_score, validate
from asr_core.features.augment import Augmentation
from asr_core.models.base import SpeechModel
from asr_core.models.saved import tokenizer_files
from asr_core.models.source import source_files
from asr_core.records.journal import Records
from asr_core.records.timing import Adviser
from asr_core.run.clock import DeviceClock
from asr_core.run.crashes import CrashLog
from asr_core.run.crowding import giving_way
from asr_core.run.heartbeat import RANKS_FOLDER, Heartbeat
from asr_core.run.incidents import Incidents
from asr_core.run.memory import MB, Memory
from asr_core.tokenizer import Tokenizer
from asr_core.trainer.accelerator import Accelerator
from asr_core.trainer.backward import Backward
from asr_core.trainer.milestones import Milestones
from asr_core.trainer.recipe import Recipe
from asr_core.trainer.reporter import Reporter
from asr_core.trainer.saver import Saver, compare_ranks
from asr_core.trainer.startup.allocation import allocate
from asr_core.trainer.startup.opening import open_records
from asr_core.trainer.startup.plan import StartupPlan, resolve_startup
from asr_core.trainer.state import RunState
from asr_core.trainer.train_state import TrainState
from asr_core.trainer.trainer import Trainer
from asr_core.trainer.transaction import Transaction

log = logging.getLogger(__name__)


def assemble(
    cfg: RunConfig,
    recipe: Recipe,
    prepare_data: Callable[[], TrainingData],
    stack: ExitStack,
    *,
    group: Group,
    memory: Memory,
    pulse: Heartbeat,
    crashes: CrashLog,
    incidents: Incidents,
    records: Records,
    started: float,
) -> tuple[Trainer, RunState, Milestones]:
    """The run's records and checkpoints are left as they are until the model has been restored."""
    beginning = resolve_startup(cfg, recipe, prepare_data, group)
    data, state = beginning.data, beginning.state
    exp_dir, report = records.exp_dir, incidents.report
    loss = group.together_untimed(lambda: recipe.build_loss(data))
    own = group.together_untimed(
        lambda: recipe.build_validation(data) if recipe.build_validation else None
    )

    # Workers and threads come before the cap and the model.
    reader = make_reader(cfg, data.train, beginning.extractor, data.tokenizer, data.augmentation)
    dev_reader = make_reader(cfg, data.dev, beginning.extractor, data.tokenizer, Augmentation())
    count, timeout = cfg.data.num_workers, cfg.distributed.timeout_seconds
    is_gpu = group.device.type == "cuda"
    accelerates = cfg.train.accelerate is True or (cfg.train.accelerate == "auto" and is_gpu)
    decoding = _only_decoding(reader) if accelerates else None
    readers = [each for each in (reader, dev_reader, decoding) if each]
    workers = start_workers(readers, count, timeout, group, memory)
    stack.enter_context(closing(workers))
    stack.enter_context(giving_way(group.device, is_capped=not memory.host_is_free))
    writer = stack.enter_context(closing(Writer(Store(exp_dir), cfg.checkpoint)))
    clock = stack.enter_context(closing(DeviceClock.of(group.device)))

    trained, events = group.together_untimed(
        lambda: allocate(cfg, recipe, beginning, memory, group)
    )
    model, objective = trained.model, partial(loss, **trained.extra.objects)
    rate = rate_of(data.dev)
    measure = ValidationStep(
        model,
        objective,
        own,
        data.tokenizer,
        cfg.precision,
        group.device,
        cfg.seed,
        rate,
        text_rules=cfg.text.description,
    )
    if state.best_by == "auto":
        state.best_by = cfg.train.best_by = rate.name if measure.gives_text else "wer"
    compare_ranks(group, trained, "at the start")
    milestones = Milestones(cfg, model, trained.optimization, beginning.plan, state.progress)
    _introduce(cfg, trained, milestones, data.tokenizer, group, workers.count)
    attachments = _attachments(cfg, data.tokenizer, model, recipe.build_model)
    if finished := _left_as_it_is(cfg, beginning, events):
        attachments = finished.attachments
        state.given = finished.state["given"]
        state.recipe_code = finished.state["recipe_code"]
        events = list(map(_without_effect, events))
    history = group.from_main(
        lambda: open_records(records, to_yaml(cfg), beginning, events, will_train=not finished)
    )
    crashes.open(exp_dir, exp_dir / RANKS_FOLDER, group.rank, history, state.progress.step)

    passes = Backward(
        model, objective, trained.optimization, clock, memory, cfg.precision, cfg.seed
    )
    batchers = Batchers(cfg, workers, group, memory, crashes, pulse.tick, report)
    train = batchers.for_training(reader, model, passes.probe)
    dev = batchers.for_evaluation(dev_reader, model, measure)
    limits = _limits(train, dev, trained, memory, cfg.precision)
    # Only the plain path lets a limit grow back, so the other finds its own at each start.
    if (origin := beginning.origin).kind == "resume" and origin.checkpoint and not accelerates:
        by_rank = origin.checkpoint.state["memory"]
        limits.load_state_dict(by_rank[group.rank % len(by_rank)])
    average = trained.optimization.average if cfg.decode.weights != "raw" else None
    weights = average.in_place_of_the_weights if average else nullcontext
    validation = partial(validate, measure, dev, weights, group=group, crashes=crashes)
    compiler = Compiler.for_rank(exp_dir, group, pulse.tick)
    proof = Proof(model, objective, trained.optimization, cfg.precision, cfg.seed, pulse.tick)
    accelerator = Accelerator(
        Runner(proof, train, decoding, beginning.plan, compiler, memory, report),
        train.loader,
        trained.optimization,
        state.progress,
        is_required=cfg.train.accelerate is True,
        tf32=cfg.precision != "fp32",
        group=group,
        crashes=crashes,
        report=report,
    )
    if not state.progress.is_finished(cfg.train):
        group.together(lambda: batchers.preflight(train, dev))
        if state.best is None and state.best_by not in measure.certain_scores:
            require_score(validation(state.progress.step), state.best_by)  # now, not in a day
        if accelerates:
            stack.enter_context(compiler.cached())
            memory.release()  # what the preflight has left
            memory.take_peak_mb()
            notes = exp_dir / RANKS_FOLDER
            death = group.from_main(lambda: deaths.last_death(notes))
            accelerator.start(deaths.watched(notes, group.rank), stack, death)

    saver = Saver(writer, state, trained, limits, attachments, group, memory, pulse.alive, report)
    if beginning.origin.kind == "resume":
        saver.mark_saved()
    adviser = Adviser(group.device, workers.count, group.cores, group.size)
    reporter = Reporter(records, adviser, cfg.data.dev_name, cfg.train, group, incidents, memory)
    if accelerates:
        reporter.flush_incidents(state.progress.step)
    clip_norm = cfg.train.clip_norm
    begin = partial(
        Transaction, passes, train, accelerator, clip_norm, group, crashes, pulse.tick, report
    )
    trainer = Trainer(
        model,
        trained.extra,
        state,
        cfg.train,
        plan=beginning.plan,
        loader=train.loader,
        accelerator=accelerator,
        begin=begin,
        validate=validation,
        saver=saver,
        reporter=stack.enter_context(closing(reporter)),
        group=group,
        crashes=crashes,
        deadline=started + 60 * (cfg.train.max_minutes or math.inf),
    )
    return trainer, state, milestones


def _only_decoding(reader: Reader) -> Reader | None:
    """A reader that leaves the features to the device, if that can make them."""
    if reason := front_end.why_not(reader.manifest, reader.extractor, reader.augmentation):
        log.info(f"The workers make the features, since {reason}.")
        return None
    return replace(reader, only_decodes=True)


def _introduce(
    cfg: RunConfig,
    trained: TrainState,
    milestones: Milestones,
    tokenizer: Tokenizer | None,
    group: Group,
    workers: int,
) -> None:
    schedule = "its own schedule" if trained.optimization.schedule.factor else cfg.schedule.name
    log.info(
        f"{milestones.describe_parameters()}, "
        f"{len(tokenizer) if tokenizer else 'no'} tokens, "
        f"{trained.optimization.name} with {schedule}, "
        f"{cfg.train.batch_seconds:g} s an update; "
        f"{cfg.precision} on {group.size} x {group.device.type}, {torch.get_num_threads()} threads "
        f"and {workers} loader workers each; writing to {cfg.exp_dir}"
    )
    if trained.optimization.shard.group:
        sizes = (f"{x / MB:.1f}" for x in group.gather(trained.optimization.state_bytes))
        log.info(f"The optimizer's state by rank, in MB: {', '.join(sizes)}")
    if group.is_main and (shortfall := milestones.expected_shortfall()):
        log.warning(shortfall)


def _left_as_it_is(
    cfg: RunConfig, beginning: StartupPlan, events: list[dict[str, Any]]
) -> layout.Checkpoint | None:
    """The last checkpoint of a run that this start will not train, though it may validate it."""
    is_rebuilt = any(each["event"] in ("repair", "model_changed") for each in events)
    if beginning.origin.kind != "resume" or is_rebuilt:
        return None
    return beginning.origin.checkpoint if beginning.state.progress.is_finished(cfg.train) else None


def _without_effect(event: dict[str, Any]) -> dict[str, Any]:
    if event["event"] != "config_changed":
        return event
    message = f"{event['message']}\nThis start trains nothing, so the run keeps its own settings."
    return {"event": "config_ignored", "message": message}


def _limits(
    train: Batcher, dev: Batcher, trained: TrainState, memory: Memory, precision: str
) -> Limits:
    optimization = trained.optimization
    shards = optimization.shard.group
    cost = trained.model.utterance_cost(10.0, 100) + trained.model.token_cost(10.0, 100)
    conditions: dict[str, Any] = {
        "device": memory.device.type,
        "capacity_mb": memory.capacity_mb,
        "precision": precision,
        "gradients": optimization.gradients.flat.numel(),
        "threads": torch.get_num_threads(),
        "beside": [optimization.name, bool(optimization.average), list(trained.extra.objects)],
        "shards": shards.size if shards else 1,
        "cost": float(cost),
    }
    return Limits({"train": train.budget, "dev": dev.budget}, conditions)


def _attachments(
    cfg: RunConfig,
    tokenizer: Tokenizer | None,
    model: SpeechModel,
    build: Callable[..., SpeechModel],
) -> dict[str, bytes]:
    attachments = {layout.CONFIG: to_yaml(cfg).encode()}
    if tokenizer:
        attachments |= tokenizer_files(tokenizer)
    return attachments | source_files(model, build) | model.attachments()
