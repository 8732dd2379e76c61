"""Building a trainer from its parts. No other module sees all of them."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from asr_core.accelerate import crash_markers, front_end
from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.controller import Accelerator
from asr_core.accelerate.equivalence import EquivalenceCheck
from asr_core.accelerate.runner import Runner, explain_unsuited
from asr_core.batching.batcher import Batcher
from asr_core.batching.limits import Limits
from asr_core.batching.sets import Batchers, make_reader
from asr_core.batching.share import start_workers
from asr_core.checkpoint import format as layout
from asr_core.checkpoint.custom_state import load_extras
from asr_core.checkpoint.store import Store, describe_skipped
from asr_core.checkpoint.writer import Writer
from asr_core.config import RunConfig, flatten, to_yaml
from asr_core.data.load.reader import Reader
from asr_core.data.prepare.preparation import TrainingData
from asr_core.distributed.group import Group
from asr_core.evaluation.runner import choose_rate_for_sets
from asr_core.evaluation.validation import ValidationStep, require_score, validate
from asr_core.features.augment import Augmentation
from asr_core.models.base import SpeechModel
from asr_core.models.saved import tokenizer_files
from asr_core.records.journal import Records
from asr_core.records.recovery import record_recovery
from asr_core.records.timing import Adviser
from asr_core.records.trackers.processes import Senders
from asr_core.run.clock import DeviceClock
from asr_core.run.cpu_contention import adapt_affinity
from asr_core.run.crashes import CrashLog
from asr_core.run.heartbeat import RANKS_FOLDER, Heartbeat
from asr_core.run.history import History, review_last_start
from asr_core.run.incidents import Incidents
from asr_core.run.memory import MB, Memory
from asr_core.storage import files
from asr_core.tokenizer import Tokenizer
from asr_core.trainer import early_stop
from asr_core.trainer.backward import Backward
from asr_core.trainer.milestones import Milestones
from asr_core.trainer.reporter import Reporter
from asr_core.trainer.saver import Saver, require_ranks_agree
from asr_core.trainer.startup.allocation import allocate
from asr_core.trainer.startup.plan import Recipe, StartupPlan, resolve_startup
from asr_core.trainer.state import RunState
from asr_core.trainer.train_state import TrainState
from asr_core.trainer.trainer import Trainer
from asr_core.trainer.transaction import Transaction

log = logging.getLogger(__name__)


class Assembly(NamedTuple):
    """A trainer, and those of its parts that the end of a start needs."""

    trainer: Trainer
    state: RunState
    milestones: Milestones
    saver: Saver


def assemble(
    cfg: RunConfig,
    recipe: Recipe,
    prepare_data: Callable[[], TrainingData],
    stack: ExitStack,
    *,
    group: Group,
    memory: Memory,
    heartbeat: Heartbeat,
    crashes: CrashLog,
    incidents: Incidents,
    records: Records,
    senders: Senders,
    started: float,
) -> Assembly:
    """Restore or initialise a run, and return its trainer.

    The run's records and checkpoints are left as they are until the model has been restored.

    Args:
        cfg: The run's settings.
        recipe: The recipe's functions.
        prepare_data: Returns the recipe's data.
        stack: Closes the workers, threads and files at the end of the run.
        group: The ranks, which all call this together.
        memory: This rank's device and its cap.
        heartbeat: Shows the other ranks that this one is alive.
        crashes: The crash log, which is opened here.
        incidents: Collects this rank's incidents.
        records: The run's metrics and events, which are opened here.
        senders: The processes of the trackers, which are started here.
        started: The `time.monotonic()` from which train.max_minutes counts.
    """
    startup = resolve_startup(cfg, recipe, prepare_data, group)
    data = startup.data
    state = startup.state
    exp_dir = records.exp_dir
    report = incidents.report
    loss = group.run_on_all_untimed(lambda: recipe.build_loss(data))
    custom_validation = group.run_on_all_untimed(
        lambda: recipe.build_validation(data) if recipe.build_validation else None
    )

    # Workers and threads are started before the cap is set and the model is built.
    reader = make_reader(cfg, data.train, startup.extractor, data.tokenizer, data.augmentation)
    dev_reader = make_reader(cfg, data.dev, startup.extractor, data.tokenizer, Augmentation())
    count = cfg.data.num_workers
    timeout = cfg.distributed.timeout_seconds
    is_gpu = group.device.type == "cuda"
    accelerates = cfg.train.accelerate is True or (cfg.train.accelerate == "auto" and is_gpu)
    decoding_reader = _make_decoding_reader(reader) if accelerates else None
    readers = [each for each in (reader, dev_reader, decoding_reader) if each]
    workers = start_workers(readers, count, timeout, group, memory)
    stack.enter_context(closing(workers))
    stack.enter_context(adapt_affinity(group.device, is_capped=not memory.host_is_uncapped))
    writer = stack.enter_context(closing(Writer(Store(exp_dir), cfg.checkpoint)))
    clock = stack.enter_context(closing(DeviceClock.for_device(group.device)))

    train_state, events, sources = group.run_on_all_untimed(
        lambda: allocate(cfg, recipe, startup, memory, group)
    )
    model = train_state.model
    if accelerates and cfg.train.accelerate == "auto":
        accelerates = _may_accelerate(model, group)
    objective = partial(loss, **train_state.extra.objects)
    rate = choose_rate_for_sets(data.dev)
    validation_step = ValidationStep(
        model,
        objective,
        custom_validation,
        data.tokenizer,
        cfg.precision,
        group.device,
        cfg.seed,
        rate,
        text=cfg.text,
    )
    if state.best_by == "auto":
        state.best_by = cfg.train.best_by = rate.name if validation_step.gives_text else "wer"
    resumed = startup.origin.resumed
    if resumed:
        state.progress.break_step = group.run_on_main(lambda: early_stop.read_break(exp_dir))
    require_ranks_agree(group, train_state, "at the start")
    milestones = Milestones(cfg, model, train_state.optimization, startup.plan, state.progress)
    _log_setup(cfg, train_state, milestones, data.tokenizer, group, workers.count)
    config = to_yaml(cfg)
    attachments = {layout.CONFIG: config.encode()}
    if data.tokenizer:
        attachments |= tokenizer_files(data.tokenizer)
    attachments |= sources | model.attachments()
    finished = _finished_checkpoint(cfg, startup, events)
    if finished:
        attachments = finished.attachments
        state.given = finished.state["given"]
        state.recipe_code = finished.state["recipe_code"]
        events = [_mark_ignored(event) for event in events]
    history = group.run_on_main(
        lambda: open_records(records, config, startup, events, will_train=not finished)
    )
    crashes.open(exp_dir, exp_dir / RANKS_FOLDER, group.rank, history, state.progress.step)

    passes = Backward(
        model, objective, train_state.optimization, clock, memory, cfg.precision, cfg.seed
    )
    batchers = Batchers(cfg, workers, group, memory, crashes, heartbeat.beat_or_stop, report)
    train = batchers.for_training(reader, model, passes.probe)
    dev = batchers.for_evaluation(dev_reader, model, validation_step)
    limits = _make_limits(train, dev, train_state, memory, cfg.precision)
    if not accelerates:
        _restore_limits(limits, resumed, group.rank)
    average = train_state.optimization.average if cfg.decode.weights != "raw" else None
    use_weights = average.swapped_in if average else nullcontext
    validation = partial(validate, validation_step, dev, use_weights, group=group, crashes=crashes)
    compiler = Compiler.for_rank(exp_dir, group, heartbeat.beat_or_stop)
    proof = EquivalenceCheck(
        model, objective, train_state.optimization, cfg.precision, cfg.seed, heartbeat.beat_or_stop
    )
    accelerator = Accelerator(
        Runner(proof, train, decoding_reader, startup.plan, compiler, memory, report),
        train.loader,
        train_state.optimization,
        state.progress,
        is_required=cfg.train.accelerate is True,
        group=group,
        crashes=crashes,
        report=report,
    )
    if not state.progress.is_finished(cfg.train):
        group.run_on_all(lambda: batchers.preflight(train, dev))
        if state.best is None and state.best_by not in validation_step.known_scores:
            # A trial validation finds a misspelt score before any time is spent on training.
            require_score(validation(state.progress.step), state.best_by)
        if accelerates:
            stack.enter_context(compiler.use_run_cache())
            memory.release()  # This frees what the preflight has left.
            memory.take_peak_mb()
            ranks_folder = exp_dir / RANKS_FOLDER
            last_crash = group.run_on_main(lambda: crash_markers.take_last_crash(ranks_folder))
            accelerator.start(
                crash_markers.record_crashes(ranks_folder, group.rank), stack, last_crash
            )
            if accelerator.obstacle and not accelerator.obstacle.is_temporary:
                _restore_limits(limits, resumed, group.rank)

    saver = Saver(
        writer, state, train_state, limits, attachments, group, memory, heartbeat.beat, report
    )
    if resumed:
        saver.mark_saved()
    adviser = Adviser(group.device, workers.count, group.cores, group.size)
    reporter = Reporter(records, adviser, cfg.data.dev_name, cfg.train, group, incidents, memory)
    if accelerates:
        reporter.flush_incidents(state.progress.step)
    clip_norm = cfg.train.clip_norm
    begin_transaction = partial(
        Transaction,
        passes,
        train,
        accelerator,
        clip_norm,
        group,
        crashes,
        heartbeat.beat_or_stop,
        report,
    )
    extra = train_state.extra
    reload_extra = partial(load_extras, resumed, extra.objects, group.device) if resumed else None
    trainer = Trainer(
        model,
        extra,
        state,
        cfg.train,
        plan=startup.plan,
        loader=train.loader,
        accelerator=accelerator,
        begin_transaction=begin_transaction,
        validate=validation,
        saver=saver,
        reporter=stack.enter_context(closing(reporter)),
        group=group,
        crashes=crashes,
        deadline=started + 60 * (cfg.train.max_minutes or math.inf),
        reload_extra=reload_extra,
    )
    if group.is_main:
        record_recovery(records, state.progress.step, group.size)
        settings = flatten(finished.config if finished else asdict(cfg))
        senders.start(cfg.train.trackers, settings, is_resume=bool(resumed))
    return Assembly(trainer, state, milestones, saver)


def open_records(
    records: Records,
    config: str,
    startup: StartupPlan,
    events: list[dict[str, Any]],
    *,
    will_train: bool,
) -> History:
    """Open the run's records, make this start's first entries, and return the crash history.

    Args:
        records: The run's metrics and events.
        config: The text of config.yaml for this start.
        startup: The start's decisions.
        events: The events of the restore.
        will_train: Whether this start trains. If not, an existing config.yaml stays.
    """
    origin = startup.origin
    step = startup.state.progress.step
    exp_dir = records.exp_dir
    if origin.resumed:
        # The checkpoint's settings stay in force until the next one is saved.
        config = (origin.resumed.folder / layout.CONFIG).read_text(encoding="utf-8")
    if will_train or not (exp_dir / layout.CONFIG).exists():
        files.write_text(exp_dir / layout.CONFIG, config)
    records.open(step, validates=startup.state.progress.validation_due)
    for path, problem in (origin.damaged | origin.damaged_source).items():
        location = Store(exp_dir).quarantine(path) if path in origin.damaged else path
        message = f"{describe_skipped(path, problem)} It is kept as {location}."
        records.event(step, event="damaged_checkpoint", message=message)
    history, incidents = review_last_start(exp_dir, exp_dir / RANKS_FOLDER, step)
    for event in (*events, *incidents):
        records.event(step, **event)
    if origin.kind != "resume":
        early_stop.forget_break(exp_dir)
        for each in startup.left_out:
            records.set_aside(step, *each)
    return history


def _may_accelerate(model: SpeechModel, group: Group) -> bool:
    """Return False, which is no incident, if `model` or any rank's machine rules that path out."""
    reason = next(filter(None, group.gather(explain_unsuited(model, group.device))), None)
    if reason:
        log.info(f"The accelerated path is off: {reason}.")
    return not reason


def _make_decoding_reader(reader: Reader) -> Reader | None:
    """Return a reader that leaves the features to the device, or None if that is impossible."""
    reason = front_end.explain_unsupported(reader.manifest, reader.extractor, reader.augmentation)
    if reason:
        log.info(f"The workers make the features, since {reason}.")
        return None
    return replace(reader, defers_features=True)


def _log_setup(
    cfg: RunConfig,
    train_state: TrainState,
    milestones: Milestones,
    tokenizer: Tokenizer | None,
    group: Group,
    workers: int,
) -> None:
    schedule = "its own schedule" if train_state.optimization.schedule.factor else cfg.schedule.name
    log.info(
        f"{milestones.describe_parameters()}, "
        f"{len(tokenizer) if tokenizer else 'no'} tokens, "
        f"{train_state.optimization.name} with {schedule}, "
        f"{cfg.train.batch_seconds:g} s an update; "
        f"{cfg.precision} on {group.size} x {group.device.type}, {torch.get_num_threads()} threads "
        f"and {workers} loader workers each; writing to {cfg.exp_dir}"
    )
    if train_state.optimization.shard.group:
        sizes = (f"{x / MB:.1f}" for x in group.gather(train_state.optimization.state_bytes))
        log.info(f"The optimizer's state by rank, in MB: {', '.join(sizes)}")
    for warning in (milestones.expected_shortfall(), milestones.expected_standstill()):
        if warning:
            log.warning(warning)


def _finished_checkpoint(
    cfg: RunConfig, startup: StartupPlan, events: list[dict[str, Any]]
) -> layout.Checkpoint | None:
    """Return the last checkpoint if this start will not train, though it may validate."""
    is_rebuilt = any(each["event"] in ("repair", "model_changed") for each in events)
    if startup.origin.kind != "resume" or is_rebuilt:
        return None
    return startup.origin.checkpoint if startup.state.progress.is_finished(cfg.train) else None


def _mark_ignored(event: dict[str, Any]) -> dict[str, Any]:
    if event["event"] != "config_changed":
        return event
    message = f"{event['message']}\nThis start trains nothing, so the run keeps its own settings."
    return {"event": "config_ignored", "message": message}


def _restore_limits(limits: Limits, resumed: layout.Checkpoint | None, rank: int) -> None:
    """Take up the micro-batch limits that a run on the plain path has learnt.

    Only that path lets a limit grow back, so the accelerated one finds its own at each start.
    """
    if resumed:
        by_rank = resumed.state["memory"]
        limits.load_state_dict(by_rank[rank % len(by_rank)])


def _make_limits(
    train: Batcher, dev: Batcher, train_state: TrainState, memory: Memory, precision: str
) -> Limits:
    """Return the micro-batch limits, with the conditions under which saved ones still hold."""
    optimization = train_state.optimization
    shards = optimization.shard.group
    cost = train_state.model.utterance_cost(10.0, 100) + train_state.model.token_cost(10.0, 100)
    conditions: dict[str, Any] = {
        "device": memory.device.type,
        "capacity_mb": memory.capacity_mb,
        "precision": precision,
        "gradients": optimization.gradients.flat.numel(),
        "threads": torch.get_num_threads(),
        "beside": [optimization.name, bool(optimization.average), list(train_state.extra.objects)],
        "shards": shards.size if shards else 1,
        "cost": float(cost),
    }
    return Limits({"train": train.budget, "dev": dev.budget}, conditions)
