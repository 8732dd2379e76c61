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
from asr_core.records.timing import PARTS
from asr_core.storage import files
from asr_core.storage.disk import Appender

log = logging.getLogger(__name__)
METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
_NOT_INCIDENTS: tuple[str, ...]
_NOT_INCIDENTS = ("validation", "resume", "restore", "finetune", "config_changed", "stopped")
_NOT_INCIDENTS += ("accelerated", "proved", "model_changed", "config_ignored")
_UNDONE_BY_A_RESUME = ("validation", "set_aside", "not_decoded")
_OUR_NAMES = frozenset(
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


def check_names(metrics: Iterable[str], taken: Collection[str] = _OUR_NAMES) -> None:
    """A recipe's metrics stand in the same lines as ours."""
    for name in metrics:
        if name in taken:
            raise Refused(f"The records have a {name} of their own. Give the metric another name.")


def own_metrics(line: dict[str, Any]) -> list[str]:
    """The names of the recipe's in an update's line, without its losses."""
    return [x for x in line if x not in {*_OUR_NAMES, "accelerated"} and not x.endswith("loss")]


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a JSON Lines file, but for any that a crash has torn."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def append_event(exp_dir: Path, step: int, *, event: str, **details: Any) -> None:
    Appender(exp_dir / EVENTS).write(_event_line(step, event, details))


def count_incidents(exp_dir: Path) -> Counter[str]:
    names = (record.get("event", "") for record in read_records(exp_dir / EVENTS))
    return Counter(name for name in names if name not in _NOT_INCIDENTS)


def describe_incidents(exp_dir: Path) -> str:
    counts = ", ".join(f"{n} {name}" for name, n in sorted(count_incidents(exp_dir).items()))
    lines = [f"Incidents: {counts or 'none'}."]
    lost = [each for each in read_records(exp_dir / EVENTS) if each.get("event") == "set_aside"]
    times = Counter(each.get("utterance") for each in lost)
    reasons = {each.get("utterance"): each.get("reason") for each in lost}
    lines += [f"  set aside {n}x: {name}: {reasons[name]}" for name, n in times.most_common(20)]
    if len(times) > 20:
        lines.append(f"  and {len(times) - 20} more utterances, named in {EVENTS}")
    return "\n".join(lines)


class Records:
    """Rank 0's records. Until `open`, as on every other rank, it writes nothing."""

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self._board: Board | None = None
        self._metrics, self._events = Appender(exp_dir / METRICS), Appender(exp_dir / EVENTS)
        self._counts: Counter[str] = Counter()

    def open(self, step: int, *, validates: bool = False) -> None:
        """Go on after `step`, dropping what was written about work that will be redone."""

        def stands(record: dict[str, Any]) -> bool:
            if (event := record.get("event")) not in _UNDONE_BY_A_RESUME:
                return True
            last = step - 1 if validates and event != "set_aside" else step
            return bool(step and record["step"] <= last)

        lost = _truncate(self.exp_dir / METRICS, step)
        kept = filter(stands, read_records(self.exp_dir / EVENTS))
        files.write_text(self.exp_dir / EVENTS, "".join(map(_line, kept)))
        self._counts = count_incidents(self.exp_dir)
        self._board = Board(self.exp_dir / "tensorboard", step + 1)
        if lost and not step:
            message = (
                f"Starting over from step 0: {lost} updates were made here, but there is no "
                f"checkpoint of them. Their metrics are in {METRICS}.old."
            )
            self.event(0, event="from_scratch", message=message)

    def update(self, metrics: dict[str, Any]) -> None:
        if self._board:
            self._metrics.write(_line(metrics).encode())
            speed = {
                "audio_seconds_per_second": metrics["audio_seconds"] / metrics["wall_seconds"],
                "data_wait_share": metrics["data_wait_seconds"] / metrics["wall_seconds"],
            }
            scalars = metrics | speed
            parts = {part: scalars.pop(f"{part}_seconds") for part in PARTS}
            self._board.scalars(metrics["step"], "train", scalars)
            self._board.scalars(metrics["step"], "seconds", parts)

    def validation(
        self, step: int, scores: dict[str, Any], details: dict[str, Any], message: str, samples: str
    ) -> None:
        """Each of `scores` gets a curve."""
        if self._board:
            self.event(step, event="validation", message=message, **scores, **details)
            self._board.scalars(step, "dev", scores)
            if samples:
                log.info(samples)
                self._board.text(step, "dev/samples", samples)

    def set_aside(self, step: int, utterance: str, cause: str, reason: str) -> None:
        details = {"utterance": utterance, "cause": cause, "reason": reason}
        self.event(step, event="set_aside", message=f"Set aside {utterance}: {reason}", **details)

    def event(self, step: int, *, event: str, message: str, **details: Any) -> None:
        if not self._board:
            return
        self._events.write(_event_line(step, event, details | {"message": message}))
        if event in _NOT_INCIDENTS:
            if event != "stopped":  # the launcher prints how a start has ended
                log.info(message)
            return
        if event not in ("failed", "refused"):
            rank = f", rank {details['rank']}" if "rank" in details else ""
            log.warning(f"step {step}{rank}: {message}")
        self._counts[event] += 1
        self._board.scalars(step, "incidents", {event: self._counts[event]})
        self._board.text(step, "incidents/log", message)

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the records of its updates."""
        if self._board:
            self._metrics.flush(sync=True)
            self._events.flush(sync=True)

    def close(self) -> None:
        if self._board:
            for each in (self._metrics, self._events, self._board):
                each.close()
            self._board = None


def _event_line(step: int, event: str, details: dict[str, Any]) -> bytes:
    line = _line({"event": event, "step": step, "time": time.time(), **details})
    return line.encode(errors="backslashreplace")


def _line(record: dict[str, Any]) -> str:
    plain = {k: None if type(v) is float and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(plain, ensure_ascii=False) + "\n"


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def _truncate(path: Path, step: int) -> int:
    """Cut the metrics after `step`; return how many lines that took away."""
    path.touch()
    size = end = lost = 0
    with path.open("rb") as file:
        for line in file:
            size += len(line)
            if (record := _parse(line)) and line.endswith(b"\n"):
                lost, end = (lost + 1, end) if record["step"] > step else (0, size)
    if lost and not step:
        shutil.copyfile(path, f"{path}.old")
    os.truncate(path, end)
    return lost
