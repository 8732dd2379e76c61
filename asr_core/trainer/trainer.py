"""The object that a recipe's training loop drives."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asr_core.accelerate.controller import Accelerator
from asr_core.batching.share import Loader
from asr_core.batching.tolerance import SetAsideMonitor
from asr_core.config import TrainConfig
from asr_core.data.load.plan import Plan, Update
from asr_core.distributed.group import Group
from asr_core.distributed.loss import PeerLost
from asr_core.errors import Ended, Refused, Stopped
from asr_core.evaluation.validation import ValidationResult
from asr_core.models.base import SpeechModel
from asr_core.run.crashes import CrashLog, place_after_step
from asr_core.run.history import PREFLIGHT, PROOF, SAVE, VALIDATION
from asr_core.trainer.early_stop import record_break
from asr_core.trainer.extra_state import ExtraState
from asr_core.trainer.reporter import Reporter
from asr_core.trainer.saver import Saver
from asr_core.trainer.state import RunState
from asr_core.trainer.transaction import Diverged, Transaction, describe_update


class Trainer:
    """The updates, validations and checkpoints of a run, as `start_training` yields them.

    All ranks must call its methods in the same order.
    """

    def __init__(
        self,
        model: SpeechModel,
        extra: ExtraState,
        state: RunState,
        config: TrainConfig,
        *,
        plan: Plan,
        loader: Loader,
        accelerator: Accelerator,
        begin_transaction: Callable[[Update, int], Transaction],
        validate: Callable[[int], ValidationResult],
        saver: Saver,
        reporter: Reporter,
        group: Group,
        crashes: CrashLog,
        deadline: float,
        reload_extra: Callable[[], object] | None,
    ) -> None:
        self._model = model
        self._config = config
        self._accelerator = accelerator
        self._state = state
        self._progress = state.progress
        self._plan = plan
        self._loader = loader
        self._begin_transaction = begin_transaction
        self._validate = validate
        self._saver = saver
        self._reporter = reporter
        self._group = group
        self._crashes = crashes
        self._deadline = deadline
        self._tolerance = SetAsideMonitor(config.max_set_aside)
        self._extra = extra
        self._reload_extra = reload_extra  # from the checkpoint that this start resumes
        self._is_in_loop = False
        self._is_replaying = False
        self._checkpoint_due = False
        self._out_of_time = False
        self._skipped_validation_step: int | None = None

    @property
    def model(self) -> SpeechModel:
        """The model that `build_model` has returned, on its device."""
        return self._model

    @property
    def state(self) -> Mapping[str, Any]:
        """The objects of `build_state`, by name. Change them right after `step` or `validate`."""
        return self._extra.objects

    @property
    def scores(self) -> dict[str, Any] | None:
        """The dev scores of the current step, or None if no start has validated it."""
        return None if self._state.dev is None else dict(self._state.dev)

    @property
    def validation_due(self) -> bool:
        """True if the settings ask for a validation at this step, and none has been made."""
        return self._progress.validation_due

    @property
    def checkpoint_due(self) -> bool:
        """True if the settings or a new best score ask for a checkpoint at this step."""
        return self._checkpoint_due

    @property
    def best_wer(self) -> float:
        """The lowest dev WER so far, in per cent. It is infinite before the first."""
        best = self._state.meters.best.get("wer")
        return best.value if best else math.inf

    @property
    def best_score(self) -> float:
        """The best value of train.best_by so far; NaN if it has had none."""
        return self._state.best.value if self._state.best else math.nan

    def updates(self) -> Iterator[Update]:
        """Yield the updates that are still to be made. Pass each to `step`.

        A `break` from the loop finishes the run, and all ranks must take it together.
        """
        progress = self._progress
        config = self._config
        self._is_in_loop = True
        if self.validation_due and not self._skip_unfinishable_validation():
            yield from self._replay_validation()
        else:
            self._read_ahead()
        if not progress.is_finished(config):
            self._reporter.show_progress(progress.step, progress.last_step(config, self._plan))
        while not progress.is_finished(config):
            if self._out_of_time:
                with self._saving_if_ended():
                    raise Stopped(f"The time of train.max_minutes={config.max_minutes:g} is up.")
            update = self._plan.update(progress.position)
            if self._crashes.should_save_before(describe_update(update)):
                self._save(wait=True)
            yield update
            if progress.position == update.position:
                raise RuntimeError("Each update must be passed to `step` before the next is drawn.")
        self._is_in_loop = False

    def step(self, update: Update) -> dict[str, Any] | None:
        """Make one update, in as many attempts and micro-batches as that takes.

        Args:
            update: The update that `updates` has just yielded.

        Returns:
            A dict of the step, the epoch, the losses, the metrics, `lr` and `grad_norm`, which is
            the same on all ranks. It is None if no step was made, because all utterances were
            set aside or because a resumed run has a validation to make up for first.
        """
        if self._is_replaying:
            return None
        self._extra.check()
        started = time.perf_counter()
        number = self._progress.step + 1
        reporter = self._reporter
        transaction = self._begin_transaction(update, number)
        with self._saving_if_ended():
            self._accelerator.before_update()
            results = transaction.prepare()
            set_aside = [each for result in results for each in result.set_aside]
            self._tolerance.add(sum(len(result.used) for result in results), set_aside)
        self._extra.check()
        for each in set_aside:  # Rank 0 may not live to record them after the update.
            reporter.records.set_aside(number, *each)
        metrics = transaction.commit(results)
        self._extra.allow_change()
        if metrics is not None:
            self._crashes.step += 1
        self._crashes.leave()
        self._crashes.mark_passed(describe_update(update), place_after_step(number - 1), PREFLIGHT)
        # The weights have moved. So if a rank is lost now, the rest of the state and the recipe's
        # own must follow them before the loss is raised, or they could not be saved.
        stats = self._group.run_and_gather(lambda: self._take_stats(transaction), or_alone=True)
        reporter.record_incidents(number, [each["incidents"] for each in stats])
        self._saver.note_limits([each["limits"] for each in stats])
        self._state.advance(update, self._config, is_step=metrics is not None)
        self._accelerator.agree([each["obstacle"] for each in stats])
        if self._loader.has_new_reader:
            self._read_ahead()
        self._checkpoint_due |= stats[0]["overdue"]
        self._out_of_time = stats[0]["out_of_time"]
        if metrics is None:
            return None
        self._checkpoint_due |= self._saver.is_due_at(number)
        line = {"step": number, "epoch": update.position.epoch, **metrics}
        meters = self._state.meters
        wall_seconds = time.perf_counter() - started
        meters.audio_seconds += reporter.record_update(line, results, stats, wall_seconds)
        meters.wall_seconds += wall_seconds
        return line

    def validate(self) -> float:
        """Score the dev set; return the score that train.best_by names, or NaN if it has none."""
        state = self._state
        step = self._progress.step
        is_first = state.dev is None
        if self._is_replaying and self._reload_extra and is_first:
            # This undoes a change after the idle `step`, which the real one has had already.
            self._reload_extra()
            self._extra.allow_change()
        self._extra.check()
        result = self._run_validation()
        self._extra.check()
        self._reporter.flush_incidents(step)
        earlier_best = dict(state.meters.best)
        state.add_validation(result)
        self._read_ahead()
        self._reporter.record_validation(step, result, state.ranking)
        score = result.scores.get(state.best_by)
        saver = self._saver
        try:
            self._checkpoint_due |= self._group.run_on_main(
                lambda: saver.lacks_scores or (score is not None and saver.is_among_best(score))
            )
        except PeerLost:  # Rank 0 may not have recorded the scores, so the next start validates.
            state.dev = None
            state.meters.best = earlier_best
            self._progress.validation_due = True
            raise
        if self._progress.is_out_of_patience(self._config):
            self._checkpoint_due = True
        if is_first:  # A checkpoint with this step's scores would not be written again.
            self._extra.allow_change()
        return math.nan if score is None else score

    def save(self) -> None:
        """Save a checkpoint, in the background where memory allows."""
        last = self._progress.is_finished(self._config)
        self._save(wait=last, last=last)

    def _replay_validation(self) -> Iterator[Update]:
        """Make the validation that the last start has not finished.

        The recipe's loop may act on it, so it gets a turn in which `step` does nothing.
        """
        if self._reload_extra:
            self._is_replaying = True
            yield self._plan.update(self._progress.position)
        if self.validation_due:
            self.validate()
        self._is_replaying = False
        self.save()

    def _finish(self) -> None:
        """Validate and save the last step, also if the recipe has left its loop early."""
        progress = self._progress
        self._reporter.close()
        if not progress.step and self._config.max_steps != 0:
            raise Refused("No update was made. See events.jsonl for utterances set aside.")
        if self._is_in_loop and not progress.is_finished(self._config):
            progress.break_step = progress.step
            exp_dir = self._reporter.records.exp_dir
            self._group.run_on_main(lambda: record_break(exp_dir, progress.step))
        if self._state.dev is None and self._skipped_validation_step != self._progress.step:
            self.validate()
        self._save(wait=True, last=True)

    def _run_validation(self) -> ValidationResult:
        crashes = self._crashes
        if self._state.dev is None:  # A resume then makes up for it, even if it was not due.
            self._progress.validation_due = True
        if crashes.crashed_recently_in(VALIDATION) or crashes.crashed_recently_in(PROOF):
            self._save(wait=True)
        with self._saving_if_ended():
            try:
                training_continues = not self._progress.is_finished(self._config)
                self._accelerator.before_validation(training_continues=training_continues)
                result = self._validate(self._progress.step)
            except Stopped:
                crashes.record_stop_in_validation()
                raise
        crashes.leave()
        crashes.mark_passed(VALIDATION)
        return result

    def _skip_unfinishable_validation(self) -> bool:
        """Skip a validation that outlasts the job's time slots, so that the run can train."""
        if not self._crashes.should_skip_validation():
            return False
        self._progress.validation_due = False
        self._skipped_validation_step = self._progress.step
        if self._group.is_main:
            message = (
                "Start after start has ended in validation, so this one is passed over. Give the "
                "job more time, or a smaller data.dev."
            )
            self._reporter.report("validation_passed_over", message)
        self._reporter.flush_incidents(self._progress.step)
        return True

    def _save(self, *, wait: bool, last: bool = False) -> None:
        self._extra.check()
        self._reporter.records.sync()
        # Step 0 is saved only for train.max_steps=0, which asks for the untrained model.
        if self._progress.step or self._config.max_steps == 0:
            self._crashes.enter_unbatched(SAVE)
            # The copy for a save in the background may be what has killed an earlier start.
            self._saver.save(wait=wait or self._crashes.crashed_recently_in(SAVE), last=last)
            self._crashes.leave()
            self._crashes.mark_passed(SAVE)
        self._checkpoint_due = False
        self._reporter.flush_incidents(self._progress.step)

    @contextmanager
    def _saving_if_ended(self) -> Iterator[None]:
        """Save if the block ends the run.

        The block must leave the model as it is, and must end on all ranks together.
        """
        try:
            yield
        except (PeerLost, Diverged):
            raise
        except Ended:
            self._crashes.leave()
            self._reporter.free_memory_for_report()
            step = self._progress.step
            # Outside a validation, the incidents belong to the update that was being made.
            self._reporter.flush_incidents(step if self.validation_due else step + 1)
            self._save(wait=True, last=True)
            raise

    def _read_ahead(self) -> None:
        """Have the workers read the coming updates. A validation interrupts that."""
        if not self._progress.is_finished(self._config):
            updates = self._plan.updates_from(self._progress.position)
            self._loader.read_ahead(
                self._loader.share(x.items, describe_update(x)) for x in updates
            )

    def _take_stats(self, transaction: Transaction) -> dict[str, Any]:
        """Return what this rank tells the others after each update. Rank 0's clock decides."""
        self._saver.collect(wait=False)
        return {
            "overdue": self._saver.is_overdue,
            "out_of_time": time.monotonic() >= self._deadline,
            "obstacle": self._accelerator.obstacle,
            "limits": self._saver.own_limits(),
            **transaction.take_stats(),
            **self._reporter.take_stats(),
        }
