"""The life of one start: claiming `exp_dir`, and saying how it ended."""

import errno
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from asr_core import logs
from asr_core.checkpoint.store import Store
from asr_core.config import RunConfig
from asr_core.data.batch import Batch
from asr_core.data.prepare import TrainingData
from asr_core.distributed.group import PeerLost
from asr_core.errors import Ended, Failed, Refused, Stopped
from asr_core.layers import SpeechModel
from asr_core.losses import Loss
from asr_core.oom import is_out_of_memory
from asr_core.records import status
from asr_core.records.journal import (
    METRICS,
    Records,
    append_event,
    count_incidents,
    describe_incidents,
    read_records,
)
from asr_core.run.rank import Rank
from asr_core.tokenizer import Tokenizer
from asr_core.trainer.assemble import RANKS_FOLDER, Recipe, assemble
from asr_core.trainer.learner import Objective
from asr_core.trainer.state import RunState
from asr_core.trainer.trainer import Trainer

log = logging.getLogger(__name__)
M = TypeVar("M", bound=SpeechModel)


@contextmanager
def start_training(
    cfg: RunConfig,
    *,
    prepare_data: Callable[[], TrainingData],
    build_model: Callable[[int], M],
    compute_loss: Callable[[M, Batch], Loss] | None = None,
    build_loss: Callable[[TrainingData], Callable[[M, Batch], Loss]] | None = None,
    build_tokenizer: Callable[[], Tokenizer | None] = lambda: None,
) -> Iterator[Trainer]:
    """Start or resume the run in `cfg.exp_dir`, as one of the job's ranks.

    `build_model` is given the size of the vocabulary. `compute_loss` is given the model and a
    micro-batch; it may be called again for the same utterances, so it must keep no state. A
    loss that depends on the training data is given as `build_loss` instead, which returns it.
    `build_tokenizer` may give a pretrained model's own, to start with in place of the data's.
    """
    if (compute_loss is None) == (build_loss is None):
        raise TypeError("start_training takes either compute_loss or build_loss.")

    def objective(data: TrainingData) -> Objective:
        return cast(Objective, build_loss(data) if build_loss else compute_loss)

    exp_dir, records, state = Path(cfg.exp_dir), Records(Path(cfg.exp_dir)), None
    try:
        rank = Rank(cfg)
    except Refused as refusal:
        status.write_status_if_free(exp_dir, refusal.status, str(refusal))
        raise
    with rank:
        rank.group.from_main(lambda: _claim(rank, exp_dir))
        rank.callback(records.close)
        rank.enter_context(logs.also_to_file(exp_dir / "train.log"))
        try:
            rank.watch(exp_dir / RANKS_FOLDER, partial(_record_freeze, exp_dir))
            data = rank.group.together(rank.unhurried(prepare_data))
            rank.defer_signals()
            trainer, state = assemble(
                rank, records, data, Recipe(build_model, objective, build_tokenizer)
            )
            was_finished = state.progress.is_finished(cfg.train) and state.dev is not None
            yield trainer
            trainer._finish()
        except Exception as error:
            rank.memory.make_room_to_report()
            rank.guard.close()
            ending = _as_ending(rank, error)
            with suppress(OSError):
                _record_ending(rank, records, state, ending or error)
            if ending is None or ending is error:
                raise
            raise ending from error
        rank.memory.make_room_to_report()
        if rank.group.is_main:
            _record_finish(cfg, state, was_finished)


def _claim(rank: Rank, exp_dir: Path) -> None:
    rank.callback(status.claim(exp_dir).release)
    status.write_status(exp_dir, status.RUNNING, "Running, unless it has been killed.")


def _record_freeze(exp_dir: Path, message: str) -> None:
    """Called by the watchdog's thread, on any rank, just before it ends the process."""
    status.write_status(exp_dir, "failed", message)
    with suppress(OSError):
        step = max((line["step"] for line in read_records(exp_dir / METRICS)), default=0)
        append_event(exp_dir, step, event="frozen", message=message)


def _as_ending(rank: Rank, error: Exception) -> Ended | None:
    """What a person should be told; None for a bug, which keeps its traceback."""
    if isinstance(error, PeerLost):
        return rank.name_the_lost(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failed(f"Cannot write to {error.filename or rank.cfg.exp_dir}: {error.strerror}.")
    if not isinstance(error, Ended):
        if not is_out_of_memory(error):
            return None
        message = f"Rank {rank.group.rank} ran out of memory outside a batch."
        rank.report("oom", message, phase="other", error=str(error)[:200])
        error = Stopped(message)
    if isinstance(error, Stopped):
        steps = Store(Path(rank.cfg.exp_dir)).steps()
        where = f"from step {steps[0]}" if steps else "from the start"
        return Stopped(f"{error} The same command goes on {where}.")
    return error


def _record_ending(rank: Rank, records: Records, state: RunState | None, error: Exception) -> None:
    exp_dir, step = Path(rank.cfg.exp_dir), state.progress.step if state else 0
    if isinstance(error, Ended):
        how, message = error.status, str(error)
    else:
        how, message = "failed", f"Rank {rank.group.rank}: {type(error).__name__}: {error}"
        log.error("".join(traceback.format_exception(error)), extra={"on_screen": False})
    known = status.read_status(exp_dir)
    if known.get("status", status.RUNNING) != status.RUNNING:
        if not rank.group.is_main:
            return
        if isinstance(error, PeerLost):  # the lost rank knew more
            how, message = known["status"], known["message"]
    for incident in rank.take_incidents():
        records.event(step + 1, **incident)
    records.event(step, event=how, message=message)
    if rank.group.is_main:
        if state:
            log.info(describe_incidents(exp_dir))
        log.info(f"{how.capitalize()}: {message}", extra={"on_screen": False})
    status.write_status(exp_dir, how, message, step=step, incidents=count_incidents(exp_dir))


def _record_finish(cfg: RunConfig, state: RunState, was_finished: bool) -> None:
    exp_dir, step, meters = Path(cfg.exp_dir), state.progress.step, state.meters
    message = f"Finished at step {step}."
    if was_finished:
        message = (
            f"This run has already finished, at step {step}. "
            "Raise train.max_steps or train.max_epochs to extend it."
        )
    if meters.best_wer is not None:
        sets = cfg.data.dev_name
        message += f" Best WER on {sets}: {meters.best_wer:.2f} % at step {meters.best_step}."
    log.info(f"{message}\n{describe_incidents(exp_dir)}")
    details = {"step": step, "best_wer": meters.best_wer, "incidents": count_incidents(exp_dir)}
    status.write_status(exp_dir, "finished", message, **details)
