"""The object that a recipe's training loop drives."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asr_core.batching.share import Loader
from asr_core.batching.tolerance import Tolerance
from asr_core.config import TrainConfig
from asr_core.data.load.plan import Plan, Update
from asr_core.distributed.group import Group, PeerLost
from asr_core.errors import Ended, Refused, Stopped
from asr_core.evaluation.validation import ValidationResult
from asr_core.models.base import SpeechModel
from asr_core.run.crashes import CrashLog, after_step
from asr_core.run.history import PREFLIGHT, PROOF, SAVE, VALIDATION
from asr_core.trainer.accelerator import Accelerator
from asr_core.trainer.extra_state import ExtraState
from asr_core.trainer.reporter import Reporter
from asr_core.trainer.saver import Saver
from asr_core.trainer.state import Best, RunState
from asr_core.trainer.transaction import Diverged, Transaction, place_of


class Trainer:
    """Made by `start_training`. All ranks must call its methods in the same order."""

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
        begin: Callable[[Update, int], Transaction],
        validate: Callable[[int], ValidationResult],
        saver: Saver,
        reporter: Reporter,
        group: Group,
        crashes: CrashLog,
        deadline: float,
    ) -> None:
        self._model, self._config, self._accelerator = model, config, accelerator
        self._state, self._progress = state, state.progress
        self._plan, self._loader, self._begin, self._validate = plan, loader, begin, validate
        self._saver, self._reporter, self._group, self._crashes = saver, reporter, group, crashes
        self._deadline, self._tolerance = deadline, Tolerance(config.max_set_aside)
        self._extra, self._checkpoint_due, self._out_of_time = extra, False, False
        self._unvalidated_step: int | None = None

    @property
    def model(self) -> SpeechModel:
        return self._model

    @property
    def state(self) -> Mapping[str, Any]:
        """What `build_state` has returned. Change it right after `step`, and nowhere else."""
        return self._extra.objects

    @property
    def scores(self) -> dict[str, Any] | None:
        """Those of the current step, if it has been validated, also by an earlier start."""
        return self._state.dev and dict(self._state.dev)

    @property
    def validation_due(self) -> bool:
        return self._progress.validation_due

    @property
    def checkpoint_due(self) -> bool:
        return self._checkpoint_due

    @property
    def best_wer(self) -> float:
        """The lowest dev WER so far, in per cent."""
        best = self._state.meters.best.get("wer")
        return best.value if best else math.inf

    @property
    def best_score(self) -> float:
        """The best value of train.best_by so far; NaN if it has had none."""
        return self._state.best.value if self._state.best else math.nan

    def updates(self) -> Iterator[Update]:
        """The updates still to be made. Pass each to `step`."""
        progress, config = self._progress, self._config
        if self.validation_due and not self._passes_validation_over():
            self.validate()  # the last start has ended before it could
            self.save()
        else:
            self._read_ahead()
        if not progress.is_finished(config):
            self._reporter.show_progress(progress.step, progress.last_step(config, self._plan))
        while not progress.is_finished(config):
            if self._out_of_time:
                with self._saving_if_ended():
                    raise Stopped(f"The time of train.max_minutes={config.max_minutes:g} is up.")
            update = self._plan.update(progress.position)
            if self._crashes.wants_save_before(place_of(update)):
                self._save(wait=True)
            yield update
            if progress.position == update.position:
                raise RuntimeError("Each update must be passed to `step` before the next is drawn.")

    def step(self, update: Update) -> dict[str, Any] | None:
        """Make the update, however many attempts and micro-batches it takes.

        Returns its step, epoch, losses, metrics, lr and grad_norm, which are alike on all ranks;
        or None if all its utterances were set aside, so that no step was made.
        """
        self._extra.check()
        started, number, reporter = time.perf_counter(), self._progress.step + 1, self._reporter
        work = self._begin(update, number)
        with self._saving_if_ended():
            self._accelerator.before_update()
            outcomes = work.prepare()
            set_aside = [each for outcome in outcomes for each in outcome.set_aside]
            self._tolerance.add(sum(len(outcome.used) for outcome in outcomes), set_aside)
        self._extra.check()
        metrics = work.commit(outcomes)
        self._extra.may_change()
        self._crashes.step += metrics is not None
        self._crashes.leave()
        self._crashes.passed(place_of(update), after_step(number - 1), PREFLIGHT)
        figures = self._group.gather_from(lambda: self._figures(work))
        reporter.incidents(number, *(each["incidents"] for each in figures))
        for each in set_aside:
            reporter.records.set_aside(number, *each)
        self._state.advance(update, self._config, is_step=metrics is not None)
        self._accelerator.agree([each["obstacle"] for each in figures])
        if self._loader.has_new_reader:
            self._read_ahead()
        self._checkpoint_due |= figures[0]["overdue"]
        self._out_of_time = figures[0]["out_of_time"]
        if metrics is None:
            return None
        self._checkpoint_due |= self._saver.falls_on(number)
        line = {"step": number, "epoch": update.position.epoch, **metrics}
        meters, wall_seconds = self._state.meters, time.perf_counter() - started
        meters.audio_seconds += reporter.update(line, outcomes, figures, wall_seconds)
        meters.wall_seconds += wall_seconds
        return line

    def validate(self) -> float:
        """Score the dev set; return the score that train.best_by names, or NaN if it has none."""
        state, step = self._state, self._progress.step
        self._extra.check()
        verdict = self._run_validation()
        self._read_ahead()
        self._reporter.flush_incidents(step)
        state.dev, self._progress.validation_due = verdict.scores | verdict.counts, False
        for name, value in verdict.scores.items():
            if value is not None:
                state.meters.note(name, Best(value, step, name in verdict.higher_is_better))
        self._reporter.validation(step, verdict, state.ranking)
        score, saver = verdict.scores.get(state.best_by), self._saver
        self._checkpoint_due |= self._group.from_main(
            lambda: saver.lacks_scores or (score is not None and saver.is_among_best(score))
        )
        return math.nan if score is None else score

    def save(self) -> None:
        """Save a checkpoint, in the background where memory allows."""
        last = self._progress.is_finished(self._config)
        self._save(wait=last, last=last)

    def _finish(self) -> None:
        """Validate and save the last step, also if the recipe has left its loop early."""
        self._reporter.close()
        if not self._progress.step and self._config.max_steps != 0:
            raise Refused("No update was made. See events.jsonl for utterances set aside.")
        if self._state.dev is None and self._unvalidated_step != self._progress.step:
            self.validate()
        self._save(wait=True, last=True)

    def _run_validation(self) -> ValidationResult:
        crashes = self._crashes
        if self._state.dev is None:  # so that a resume makes up for one that was not due, too
            self._progress.validation_due = True
        if crashes.is_wary_of(VALIDATION) or crashes.is_wary_of(PROOF):
            self._save(wait=True)
        with self._saving_if_ended():
            try:
                goes_on = not self._progress.is_finished(self._config)
                self._accelerator.before_validation(goes_on=goes_on)
                verdict = self._validate(self._progress.step)
            except Stopped:
                crashes.stop_in_validation()
                raise
        crashes.leave()
        crashes.passed(VALIDATION)
        return verdict

    def _passes_validation_over(self) -> bool:
        """One that is longer than the job's slots must not keep the run from training."""
        if not self._crashes.gives_up_validation():
            return False
        self._progress.validation_due, self._unvalidated_step = False, self._progress.step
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
        if self._progress.step or self._config.max_steps == 0:  # which asks for the untrained model
            self._crashes.turn_to(SAVE)
            # The copy for a save in the background may be what has killed an earlier start.
            self._saver.save(wait=wait or self._crashes.is_wary_of(SAVE), last=last)
            self._crashes.leave()
            self._crashes.passed(SAVE)
        self._checkpoint_due = False
        self._reporter.flush_incidents(self._progress.step)

    @contextmanager
    def _saving_if_ended(self) -> Iterator[None]:
        """Around work that leaves the model as it is, and that ends on all ranks together."""
        try:
            yield
        except (PeerLost, Diverged):
            raise
        except Ended:
            self._crashes.leave()
            self._reporter.make_room()
            self._reporter.flush_incidents(self._progress.step + (not self.validation_due))
            self._save(wait=True, last=True)
            raise

    def _read_ahead(self) -> None:
        """Have the workers read the updates to come. A validation takes them off that."""
        if not self._progress.is_finished(self._config):
            updates = self._plan.updates_from(self._progress.position)
            self._loader.read_ahead(self._loader.share(x.items, place_of(x)) for x in updates)

    def _figures(self, work: Transaction) -> dict[str, Any]:
        """What this rank tells the others after each update. Rank 0's clock decides."""
        self._saver.collect(wait=False)
        due = {"overdue": self._saver.is_overdue, "out_of_time": time.monotonic() >= self._deadline}
        path = {"obstacle": self._accelerator.obstacle}
        return work.take_figures() | self._reporter.take_figures() | due | path
