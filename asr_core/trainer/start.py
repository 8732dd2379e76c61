"""The entry point of training: claiming `exp_dir`, and recording how the start has ended."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch.optim import Optimizer

from asr_core.checkpoint.custom_state import Stateful
from asr_core.checkpoint.store import Store
from asr_core.config import RunConfig
from asr_core.data.prepare.preparation import TrainingData
from asr_core.distributed.group import Group
from asr_core.distributed.loss import PeerLost
from asr_core.errors import Ended, Failed, Stopped
from asr_core.evaluation.validation import Validation
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.losses.loss import Loss
from asr_core.models.base import SpeechModel
from asr_core.records import status
from asr_core.records.ending import record_error, record_finish, record_freeze
from asr_core.records.journal import Records
from asr_core.records.trackers.processes import Senders, require_installed
from asr_core.run.crashes import CrashLog
from asr_core.run.heartbeat import RANKS_FOLDER, Heartbeat, supersede_earlier_starts
from asr_core.run.incidents import Incidents, Report
from asr_core.run.joining import join
from asr_core.run.memory import Memory
from asr_core.storage import disk
from asr_core.storage.locks import LockBusy
from asr_core.system import logs, processes
from asr_core.system.oom import describe_oom, is_out_of_memory
from asr_core.tokenizer import Tokenizer
from asr_core.trainer import early_stop
from asr_core.trainer.assemble import assemble
from asr_core.trainer.rescue import rescue
from asr_core.trainer.startup.plan import Recipe
from asr_core.trainer.state import RunState
from asr_core.trainer.trainer import Trainer

M = TypeVar("M", bound=SpeechModel)


@contextmanager
def start_training(
    cfg: RunConfig,
    *,
    prepare_data: Callable[[], TrainingData],
    build_model: Callable[[int], M],
    compute_loss: Callable[..., Loss] | None = None,
    build_loss: Callable[[TrainingData], Callable[..., Loss]] | None = None,
    build_tokenizer: Callable[[], Tokenizer | None] = lambda: None,
    build_optimizer: Callable[[M], Optimizer | Sequence[Optimizer]] | None = None,
    schedule: Callable[[int, int], float] | None = None,
    build_state: Callable[[M], Mapping[str, Stateful]] | None = None,
    build_validation: Callable[[TrainingData], Validation] | None = None,
    build_features: Callable[[], FeatureExtractor] | None = None,
) -> Iterator[Trainer]:
    """Start or resume the run in `cfg.exp_dir`, as one of the job's ranks.

    When the block ends without an error, the last step is validated and saved.

    Args:
        cfg: The run's settings: a `RunConfig`, or the recipe's subclass of it.
        prepare_data: Returns the training set, the dev set, the tokenizer and the augmentation.
        build_model: Takes the size of the vocabulary, which is 0 without a tokenizer, and returns
            the model on the CPU. It is called more than once, since a first copy gives the model's
            signature.
        compute_loss: Takes the model, a micro-batch, and each object of `build_state` by its name,
            and returns the summed `Loss`. It may be called again for the same utterances, so it
            must keep no state.
        build_loss: Takes the training data and returns `compute_loss`, for a loss that depends on
            the data. Give exactly one of the two.
        build_tokenizer: Returns a pretrained model's own tokenizer, which a new run then uses in
            place of the data's, or None.
        build_optimizer: Takes the model and returns one or several torch optimizers, which replace
            `cfg.optim`. Each group's `lr` is its peak. It is called twice, since a first copy takes
            a trial step.
        schedule: Takes the step from 1 and the epoch from 0, and returns the factor on the peak
            learning rates. It replaces `cfg.schedule`.
        build_state: Takes the model, with the weights that this start begins with, and returns a
            dict of objects with `state_dict` and `load_state_dict`. Checkpoints then hold their
            state.
        build_validation: Takes the training data and returns a `Validation`, which replaces greedy
            search.
        build_features: Returns a model family's own feature extractor, which replaces
            `features.kind`.

    Yields:
        The `Trainer` that the recipe's loop drives.
    """
    if compute_loss and not build_loss:
        build_loss = partial(_ignore_data, compute_loss)
    elif compute_loss or not build_loss:
        raise TypeError("start_training takes either compute_loss or build_loss.")
    require_installed(cfg.train.trackers)
    recipe = Recipe(
        build_model,
        build_loss,
        build_tokenizer,
        build_optimizer,
        schedule,
        build_state,
        build_validation,
        build_features or partial(build_extractor, cfg.features),
    )
    exp_dir = Path(cfg.exp_dir)
    state = None
    saver = None
    started = processes.job_start_time()
    with ExitStack() as stack:
        stack.enter_context(processes.catch_stop_signals(at_once=False))
        group, memory = _claim(stack, cfg)
        heartbeat = Heartbeat(group)
        incidents = Incidents(group.rank)
        crashes = stack.enter_context(closing(CrashLog(heartbeat.beat_or_stop)))
        records = stack.enter_context(closing(Records(exp_dir)))
        stack.enter_context(logs.log_to_file(exp_dir / "train.log"))
        senders = stack.enter_context(closing(Senders(exp_dir)))
        if cfg.given:
            cfg.given.announce()
        try:
            timeout = cfg.distributed.timeout_seconds
            on_freeze = partial(record_freeze, exp_dir)
            stack.enter_context(
                heartbeat.start_watchdog(exp_dir / RANKS_FOLDER, timeout, on_freeze)
            )
            trainer, state, milestones, saver = assemble(
                cfg,
                recipe,
                prepare_data,
                stack,
                group=group,
                memory=memory,
                heartbeat=heartbeat,
                crashes=crashes,
                incidents=incidents,
                records=records,
                senders=senders,
                started=started,
            )
            was_finished = state.progress.is_finished(cfg.train) and state.dev is not None
            yield trainer
            trainer._finish()
        except Exception as error:
            memory.lift_cap()
            crashes.close()
            ending = _explain_error(error, exp_dir, group.rank, heartbeat, incidents.report)
            step = state.progress.step if state else None
            if isinstance(ending, PeerLost):
                ending = rescue(ending, step or 0, saver, heartbeat, records)
            if not heartbeat.is_superseded:
                record_error(records, ending or error, incidents.take(), group.rank, step)
            if ending is None or ending is error:
                raise
            raise ending from error
        memory.lift_cap()
        if group.is_main:
            _announce_finish(cfg, state, was_finished, milestones.shortfall())


def _ignore_data(loss: Callable[..., Loss], data: TrainingData) -> Callable[..., Loss]:
    return loss


def _claim(stack: ExitStack, cfg: RunConfig) -> tuple[Group, Memory]:
    """Join the other ranks, and hold `exp_dir` until `stack` is closed."""
    exp_dir = Path(cfg.exp_dir)
    try:
        with processes.catch_stop_signals(at_once=True):
            group, memory = join(stack, cfg.distributed, cfg.device, cfg.memory)
    except Ended as ending:
        status.write_status_if_free(exp_dir, ending.status, str(ending))
        raise

    def lock() -> None:
        stack.callback(status.claim(exp_dir).release)
        _shut_out_survivors(exp_dir, cfg.distributed.timeout_seconds)
        status.write_status(exp_dir, status.RUNNING, "Running, unless it has been killed.")

    with group.with_join_timeout():
        group.run_on_main(lock)
    return group, memory


def _shut_out_survivors(exp_dir: Path, timeout_seconds: float) -> None:
    """Let a rank of the last start finish its rescue, and keep any other from beginning one."""
    try:
        with Store(exp_dir).lock().acquire(timeout_seconds):
            supersede_earlier_starts(exp_dir / RANKS_FOLDER)
    except LockBusy as error:
        raise Failed(
            f"A rank of the last job is still saving in {exp_dir}, or is frozen there. Wait for "
            "it, or kill it."
        ) from error


def _explain_error(
    error: Exception, exp_dir: Path, rank: int, heartbeat: Heartbeat, report: Report
) -> Ended | None:
    """Return the message and exit status for an error; None for a bug, to keep its traceback."""
    if isinstance(error, PeerLost):
        return heartbeat.explain_loss(error)
    error = processes.as_stop(error) or error
    if not isinstance(error, Ended):
        if is_out_of_memory(error):
            message = describe_oom(rank, error)
            report("oom", message, phase="other", error=str(error)[:200])
            error = Stopped(message)
        else:
            return disk.as_failure(error, f"the disk of {exp_dir} or of data.prepared_dir")
    if isinstance(error, Stopped):
        steps = Store(exp_dir).steps()
        where = f"from step {steps[0]}" if steps else "from the start"
        return Stopped(f"{error} The same command goes on {where}.")
    return error


def _announce_finish(cfg: RunConfig, state: RunState, was_finished: bool, shortfall: str) -> None:
    exp_dir = Path(cfg.exp_dir)
    step = state.progress.step
    best = state.best
    ranking = state.ranking
    cause = ""
    remedy = "Raise train.max_steps or train.max_epochs to extend it."
    if state.progress.has_left_loop:
        cause = ", since the recipe has left its loop"
        remedy = f"Delete {exp_dir / early_stop.FILE} to extend it."
    elif state.progress.is_out_of_patience(cfg.train):
        cause = f", since train.patience={cfg.train.patience} has run out"
        remedy = "Raise train.patience to extend it."
    message = f"Finished at step {step}{cause}."
    if was_finished:
        message = f"This run has already finished, at step {step}{cause}. {remedy}"
    if best:
        score = ranking.format_score(best.value)
        message += f" Best {ranking.label} on {cfg.data.dev_name}: {score} at step {best.step}."
    wer = state.meters.best.get("wer")
    scores = {
        "best_wer": wer.value if wer else None,
        "best_by": ranking.by,
        "best_score": best.value if best else None,
        "stopped_early": bool(cause),
    }
    record_finish(exp_dir, message, shortfall, step=step, **scores)
