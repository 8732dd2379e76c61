"""What a run writes about itself: `metrics.jsonl`, `events.jsonl` and TensorBoard."""

import json
import logging
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.records.board import Board
from asr_core.records.curves import PARTS, name_points, name_update_points
from asr_core.storage import files
from asr_core.storage.disk import Appender

log = logging.getLogger(__name__)
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
_NOT_INCIDENTS = (
    "validation",
    "resume",
    "restore",
    "finetune",
    "config_changed",
    "stopped",
    "accelerated",
    "proved",
    "model_changed",
    "config_ignored",
    "rescue",
    "recovered",
)
_MAX_LISTED_UTTERANCES = 20
_UNDONE_BY_RESUME = ("validation", "set_aside", "not_decoded")
_RESERVED_NAMES = frozenset(
    [
        "step",
        "epoch",
        "lr",
        "grad_norm",
        "loss_scale",
        "audio_seconds",
        "wall_seconds",
        "data_wait_seconds",
        "padding",
        "micro_batches",
        "oom_retries",
        "peak_memory_mb",
        "last_step",
        "remaining_seconds",
        "utterances",
        "audio_seconds_per_second",
        "data_wait_share",
        "event",
        "time",
        "message",
        "best_by",
        "text_rules",
        "higher_is_better",
    ]
) | {f"{part}_seconds" for part in PARTS}


def check_names(metrics: Iterable[str], taken: Collection[str] = _RESERVED_NAMES) -> None:
    """Refuse a name among a recipe's `metrics` that is `taken` by a field of the same record."""
    for name in metrics:
        if name in taken:
            raise Refused(f"The records have a {name} of their own. Give the metric another name.")


def custom_metric_names(line: dict[str, Any]) -> list[str]:
    """Return the names of the recipe's metrics in an update's `line`, without its losses."""
    built_in = {*_RESERVED_NAMES, "accelerated"}
    return [name for name in line if name not in built_in and not name.endswith("loss")]


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of the JSON Lines file at `path`, but for any that a crash has torn."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                record = parse_record(line)
                if record is not None:
                    yield record


def last_recorded_step(exp_dir: Path) -> int:
    """Return the step of the last update in the metrics of `exp_dir`, or 0 if there is none."""
    return max((line["step"] for line in read_records(exp_dir / METRICS)), default=0)


def append_event(exp_dir: Path, step: int, *, event: str, **details: Any) -> None:
    """Add an `event` at `step`, with its `details`, to the run in `exp_dir`, from any rank."""
    Appender(exp_dir / EVENTS).write(_encode_event(step, event, details))


def count_incidents(exp_dir: Path) -> Counter[str]:
    """Count the events in `exp_dir` by name, leaving out routine ones such as validations."""
    names = (record.get("event", "") for record in read_records(exp_dir / EVENTS))
    return Counter(name for name in names if name not in _NOT_INCIDENTS)


def describe_incidents(exp_dir: Path) -> str:
    """Return a summary of the incidents in `exp_dir`, with the utterances most often set aside."""
    counts = sorted(count_incidents(exp_dir).items())
    summary = ", ".join(f"{count} {name}" for name, count in counts)
    lines = [f"Incidents: {summary or 'none'}."]
    times_set_aside = Counter[str | None]()
    reasons = {}
    recoveries = []
    for record in read_records(exp_dir / EVENTS):
        if record.get("event") == "set_aside":
            times_set_aside[record.get("utterance")] += 1
            reasons[record.get("utterance")] = record.get("reason")
        elif record.get("event") == "recovered":
            recoveries.append(record)
    if recoveries:
        updates = sum(each.get("updates_lost", 0) for each in recoveries)
        seconds = sum(each.get("seconds", 0) for each in recoveries)
        lines.append(
            f"  recovered {len(recoveries)}x from a lost rank, at a cost of {updates} "
            f"{'update' if updates == 1 else 'updates'} and {seconds:.0f} s; "
            f"ranks after the last: {recoveries[-1].get('ranks')}"
        )
    for utterance, count in times_set_aside.most_common(_MAX_LISTED_UTTERANCES):
        lines.append(f"  set aside {count}x: {utterance}: {reasons[utterance]}")
    num_unlisted = len(times_set_aside) - _MAX_LISTED_UTTERANCES
    if num_unlisted > 0:
        lines.append(f"  and {num_unlisted} more utterances, named in {EVENTS}")
    return "\n".join(lines)


class Records:
    """The writer of the metrics, the events and TensorBoard's file in `exp_dir`.

    It writes nothing until `open` is called, which only rank 0 does.
    """

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self.last_update: dict[str, Any] | None = None  # its metrics, which every rank has
        self._board: Board | None = None
        self._metrics = Appender(exp_dir / METRICS)
        self._events = Appender(exp_dir / EVENTS)
        self._incident_counts: Counter[str] = Counter()

    def open(self, step: int, *, validates: bool = False) -> None:
        """Continue the records after `step`, dropping those of work that will be redone.

        With `validates`, that includes the validation at `step` itself.
        """

        def still_holds(record: dict[str, Any]) -> bool:
            event = record.get("event")
            if event not in _UNDONE_BY_RESUME:
                return True
            last_step = step - 1 if validates and event != "set_aside" else step
            return bool(step > 0 and record["step"] <= last_step)

        num_lost = _truncate_metrics(self.exp_dir / METRICS, step)
        events = read_records(self.exp_dir / EVENTS)
        lines = [_to_json_line(record) for record in events if still_holds(record)]
        files.write_text(self.exp_dir / EVENTS, "".join(lines))
        self._incident_counts = count_incidents(self.exp_dir)
        self._board = Board(self.exp_dir / "tensorboard", step + 1)
        if num_lost and step == 0:
            message = (
                f"Starting over from step 0: {num_lost} updates were made here, but there is no "
                f"checkpoint of them. Their metrics are in {METRICS}.old."
            )
            self.event(0, event="from_scratch", message=message)

    def update(self, metrics: dict[str, Any]) -> None:
        """Record the `metrics` of one update."""
        self.last_update = metrics
        if self._board:
            self._metrics.write(_to_json_line(metrics).encode())
            self._board.add_scalars(metrics["step"], name_update_points(metrics))

    def validation(
        self, step: int, scores: dict[str, Any], details: dict[str, Any], message: str, samples: str
    ) -> None:
        """Record a validation.

        Args:
            step: The update after which it was made.
            scores: The dev scores, each of which gets a curve.
            details: Further keys of the event.
            message: The line for the log.
            samples: Example transcripts for the log and TensorBoard, or "" for none.
        """
        if self._board:
            self.event(step, event="validation", message=message, **scores, **details)
            self._board.add_scalars(step, name_points("dev", scores))
            if samples:
                log.info(samples)
                self._board.add_text(step, "dev/samples", samples)

    def set_aside(self, step: int, utterance: str, cause: str, reason: str) -> None:
        """Record that an utterance has been left out of an update.

        Args:
            step: That update.
            utterance: The utterance's id.
            cause: The kind of problem, for programs.
            reason: Its description, for people.
        """
        details = {"utterance": utterance, "cause": cause, "reason": reason}
        self.event(step, event="set_aside", message=f"Set aside {utterance}: {reason}", **details)

    def event(self, step: int, *, event: str, message: str, **details: Any) -> None:
        """Record an event, and log it. An incident is a warning, and also goes to TensorBoard.

        Args:
            step: The update that it belongs to.
            event: Its name, such as "oom".
            message: Its description.
            **details: Further keys of its line in `events.jsonl`.
        """
        if not self._board:
            return
        self._events.write(_encode_event(step, event, details | {"message": message}))
        if event in _NOT_INCIDENTS:
            if event != "stopped":  # The launcher prints how a start has ended.
                log.info(message)
            return
        if event not in ("failed", "refused"):
            rank = f", rank {details['rank']}" if "rank" in details else ""
            log.warning(f"step {step}{rank}: {message}")
        self._incident_counts[event] += 1
        self._board.add_scalars(step, {f"incidents/{event}": self._incident_counts[event]})
        self._board.add_text(step, "incidents/log", message)

    def sync(self) -> None:
        """Force the records to the disk, which must happen before their checkpoint gets there."""
        if self._board:
            self._metrics.flush(sync=True)
            self._events.flush(sync=True)

    def close(self) -> None:
        """Write what is pending, and ignore all later records."""
        if self._board:
            self._metrics.close()
            self._events.close()
            self._board.close()
            self._board = None


def _encode_event(step: int, event: str, details: dict[str, Any]) -> bytes:
    line = _to_json_line({"event": event, "step": step, "time": time.time(), **details})
    return line.encode(errors="backslashreplace")


def _to_json_line(record: dict[str, Any]) -> str:
    """Return `record` as a line, with null for NaN and infinity, which JSON lacks."""
    finite = {
        key: None if type(value) is float and not math.isfinite(value) else value
        for key, value in record.items()
    }
    return json.dumps(finite, ensure_ascii=False) + "\n"


def parse_record(line: bytes) -> dict[str, Any] | None:
    """Return the record on a `line` of metrics or events, or None if a crash has torn it."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def _truncate_metrics(path: Path, step: int) -> int:
    """Drop the lines after `step`, and return their number. At step 0 a copy is left."""
    path.touch()
    position = 0
    new_size = 0
    num_lost = 0
    with path.open("rb") as file:
        for line in file:
            position += len(line)
            record = parse_record(line)
            if record is None or not line.endswith(b"\n"):
                continue
            if record["step"] > step:
                num_lost += 1
            else:
                num_lost = 0
                new_size = position
    if num_lost and step == 0:
        shutil.copyfile(path, f"{path}.old")
    os.truncate(path, new_size)
    return num_lost
