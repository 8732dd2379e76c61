"""The object that a recipe's training loop drives."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from asr_core.batching.batcher import Ladder
from asr_core.batching.share import Share
from asr_core.batching.tolerance import Tolerance
from asr_core.data.plan import Plan, Update
from asr_core.data.reader import Reader
from asr_core.data.workers import Workers
from asr_core.distributed.group import PeerLost
from asr_core.errors import Ended, Refused, Stopped
from asr_core.evaluation import evaluator as evaluation
from asr_core.layers import SpeechModel
from asr_core.records import timing
from asr_core.records.display import Display
from asr_core.records.journal import Records
from asr_core.run.rank import Rank
from asr_core.scoring.alignment import score
from asr_core.trainer.learner import Learner
from asr_core.trainer.saver import Saver
from asr_core.trainer.state import RunState
from asr_core.trainer.transaction import Diverged, Outcome, Transaction, place_of

log = logging.getLogger(__name__)
_SAMPLES = 3


@dataclass
class Feed:
    """Where training data comes from."""

    plan: Plan
    reader: Reader
    workers: Workers


class Trainer:
    """Made by `start_training`. All ranks must call its methods in the same order."""

    def __init__(
        self,
        rank: Rank,
        learner: Learner,
        state: RunState,
        feed: Feed,
        *,
        ladder: Ladder,
        evaluator: evaluation.Evaluator,
        saver: Saver,
        records: Records,
    ) -> None:
        self._rank, self._learner, self._state, self._feed = rank, learner, state, feed
        self._ladder, self._evaluator = ladder, evaluator
        self._saver, self._records = saver, records
        self._cfg, self._progress = rank.cfg, state.progress
        self._tolerance = Tolerance(rank.cfg.train.max_set_aside)
        self._checkpoint_due = self._out_of_time = False
        self._display: Display | None = None
        group = rank.group
        self._adviser = timing.Adviser(rank.device, feed.workers.count, group.cores, group.size)

    @property
    def model(self) -> SpeechModel:
        return self._learner.model

    @property
    def validation_due(self) -> bool:
        return self._progress.validation_due

    @property
    def checkpoint_due(self) -> bool:
        return self._checkpoint_due

    @property
    def best_wer(self) -> float:
        """The lowest dev WER so far, in per cent."""
        best = self._state.meters.best_wer
        return math.inf if best is None else best

    def updates(self) -> Iterator[Update]:
        """The updates still to be made. Pass each to `step`."""
        progress, train = self._progress, self._cfg.train
        if self.validation_due:  # the last start was stopped before it could
            self.validate()
        else:
            self._read_ahead()
        if not progress.is_finished(train):
            shown = self._rank.group.is_main
            self._display = Display(progress.step, self._last_step(), train.log_every_steps, shown)
            self._rank.callback(self._display.close)
        while not progress.is_finished(train):
            if self._out_of_time:
                with self._saving_if_ended():
                    raise Stopped(f"The time of train.max_minutes={train.max_minutes:g} is up.")
            update = self._feed.plan.update(progress.position)
            if self._rank.guard.deaths(place_of(update)):
                self._save(wait=True)
            yield update
            if progress.position == update.position:
                raise RuntimeError("Each update must be passed to `step` before the next is drawn.")

    def step(self, update: Update) -> None:
        """Make the update, however many attempts and micro-batches it takes."""
        started, number = time.perf_counter(), self._progress.step + 1
        rank, feed = self._rank, self._feed
        work = Transaction(rank, self._learner, self._ladder, feed.reader, update, number)
        with self._saving_if_ended():
            outcomes = work.prepare(feed.workers)
            set_aside = [each for outcome in outcomes for each in outcome.set_aside]
            self._tolerance.add(sum(len(outcome.used) for outcome in outcomes), set_aside)
        # An update that has lost all its utterances is passed over, and is no step.
        metrics = work.commit(outcomes) if any(outcome.frames for outcome in outcomes) else None
        self._passed(place_of(update))
        reports = rank.group.gather_from(lambda: self._report(work))
        self._record_incidents([report["incidents"] for report in reports], number)
        for each in set_aside:
            self._records.set_aside(number, each)
        self._advance(update, is_step=metrics is not None)
        self._checkpoint_due |= reports[0]["overdue"]
        self._out_of_time = reports[0]["out_of_time"]
        if metrics is not None:
            line = {"step": number, "epoch": update.position.epoch, **metrics}
            self._record_update(line, outcomes, reports, time.perf_counter() - started)

    def validate(self) -> float:
        """Score the dev set with greedy decoding; return the WER in per cent."""
        step, meters = self._progress.step, self._state.meters
        with self._saving_if_ended():
            result = self._evaluator.evaluate(step)
        self._passed(evaluation.PLACE)
        self._read_ahead()
        self._flush_incidents(step)
        total = score(result.transcripts)
        loss = result.loss / result.frames if result.frames and math.isfinite(result.loss) else None
        self._state.dev = {"loss": loss, **total.as_dict()}
        self._progress.validation_due = False
        if total.wer < self.best_wer:
            meters.best_wer, meters.best_step = total.wer, step
        self._record_incidents([evaluation.not_decoded(result.transcripts)], step)
        samples = result.transcripts[:: -(-len(result.transcripts) // _SAMPLES)]
        self._records.validation(
            step,
            self._state.dev,
            f"step {step}  {self._cfg.data.dev_name}: loss {loss or math.nan:.4f}, {total}",
            "\n".join(f"{t.id}\n  ref: {t.reference}\n  hyp: {t.hypothesis}" for t in samples),
        )
        self._checkpoint_due |= self._rank.group.from_main(
            lambda: self._saver.is_among_best(total.wer)
        )
        return total.wer

    def save(self) -> None:
        """Save a checkpoint, in the background where memory allows."""
        last = self._progress.is_finished(self._cfg.train)
        self._save(wait=last, last=last)

    def _finish(self) -> None:
        """Validate and save the last step, also if the recipe has left its loop early."""
        if self._display:
            self._display.close()
        if not self._progress.step and self._cfg.train.max_steps != 0:
            raise Refused("No update was made. See events.jsonl for utterances set aside.")
        if self._state.dev is None:
            self.validate()
        self._save(wait=True, last=True)

    def _save(self, *, wait: bool, last: bool = False) -> None:
        self._records.sync()
        self._saver.save(wait=wait, last=last)
        self._checkpoint_due = False
        self._flush_incidents(self._progress.step)

    @contextmanager
    def _saving_if_ended(self) -> Iterator[None]:
        """Around work that leaves the model as it is, and that ends on all ranks together."""
        try:
            yield
        except (PeerLost, Diverged):
            raise
        except Ended:
            self._rank.guard.leave()
            self._rank.memory.make_room_to_report()
            self._flush_incidents(self._progress.step + (not self.validation_due))
            self._save(wait=True, last=True)
            raise

    def _read_ahead(self) -> None:
        """Have the workers read the updates to come. A validation takes them off that."""
        feed = self._feed
        if not self._progress.is_finished(self._cfg.train):
            shares = (
                Share(self._rank, feed.reader, update.items, place_of(update)).for_workers
                for update in feed.plan.updates_from(self._progress.position)
            )
            feed.workers.follow(feed.reader, shares)

    def _last_step(self) -> int:
        """Estimated, if epochs end the run: their numbers of updates differ a little."""
        train, (epoch, update) = self._cfg.train, self._progress.position
        if train.max_epochs is None:
            return train.max_steps or 0
        left = (train.max_epochs - epoch) * self._feed.plan.updates_in(epoch) - update
        return min(self._progress.step + left, train.max_steps or self._progress.step + left)

    def _passed(self, place: str) -> None:
        guard = self._rank.guard
        guard.leave()
        if guard.passed(place) and self._rank.group.is_main:
            message = f"Got past {place} one utterance at a time. Micro-batches stay smaller."
            self._rank.report("micro_batches_shrunk", message, ceiling=guard.ceiling)

    def _report(self, work: Transaction) -> dict[str, Any]:
        self._saver.collect(wait=False)
        minutes = self._cfg.train.max_minutes or math.inf
        return {
            "seconds": work.take_seconds(),
            "retries": self._ladder.end_round(),
            "peak_mb": self._rank.memory.take_peak_mb(),
            "overdue": self._saver.is_overdue,
            "out_of_time": self._rank.age_seconds >= 60 * minutes,
            "incidents": self._rank.take_incidents(),
        }

    def _advance(self, update: Update, *, is_step: bool) -> None:
        def falls_on(count: int, every: int | None) -> bool:
            return every is not None and count % every == 0

        progress, train = self._progress, self._cfg.train
        progress.epoch, progress.update = update.following
        self._learner.schedule.epoch += update.ends_epoch
        if is_step:
            progress.step += 1
            self._state.dev = None
            self._checkpoint_due |= falls_on(progress.step, self._cfg.checkpoint.every_steps)
        progress.validation_due = self._state.dev is None and (
            progress.is_finished(train)
            or falls_on(progress.step, train.validate_every_steps)
            or (update.ends_epoch and falls_on(progress.epoch, train.validate_every_epochs))
        )

    def _flush_incidents(self, step: int) -> None:
        self._record_incidents(self._rank.group.gather(self._rank.take_incidents()), step)

    def _record_incidents(self, by_rank: list[list[dict[str, Any]]], step: int) -> None:
        for incidents in by_rank:
            for incident in incidents:
                self._records.event(step, **incident)

    def _record_update(
        self,
        line: dict[str, Any],
        outcomes: list[Outcome],
        reports: list[dict[str, Any]],
        wall_seconds: float,
    ) -> None:
        used = sorted(item for outcome in outcomes for item in outcome.used)
        audio_seconds = sum(item.seconds for item in used)
        seconds = [report["seconds"] for report in reports]
        line |= {
            "audio_seconds": round(audio_seconds, 3),
            "wall_seconds": round(wall_seconds, 6),
            "data_wait_seconds": round(max(parts["loading"] for parts in seconds), 6),
            **timing.split(wall_seconds, seconds),
            "padding": round(abs(1 - audio_seconds / sum(e.padded_seconds for e in outcomes)), 4),
            "micro_batches": sum(outcome.micro_batches for outcome in outcomes),
            "oom_retries": sum(report["retries"] for report in reports),
            "peak_memory_mb": round(max(report["peak_mb"] for report in reports), 1),
        }
        if self._cfg.train.log_utterances:
            line["utterances"] = [self._feed.reader.manifest.id(item.row) for item in used]
        self._state.meters.audio_seconds += audio_seconds
        self._state.meters.wall_seconds += wall_seconds
        self._records.update(line)
        if self._display:
            self._display.update(line)
        if advice := self._adviser.advice(line):
            log.warning(advice)
