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

from asr_core import files
from asr_core.errors import Refused
from asr_core.records.board import Board
from asr_core.records.timing import PARTS

log = logging.getLogger(__name__)
METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
_NOT_INCIDENTS: tuple[str, ...]
_NOT_INCIDENTS = ("validation", "resume", "restore", "finetune", "config_changed", "stopped")
_NOT_INCIDENTS += ("accelerated", "proved")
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
        "higher_is_better",
    ]
) | {f"{part}_seconds" for part in PARTS}


def check_names(metrics: Iterable[str], taken: Collection[str] = _OUR_NAMES) -> None:
    """A recipe's metrics stand in the same lines as ours."""
    for name in metrics:
        if name in taken:
            raise Refused(f"The records have a {name} of their own. Give the metric another name.")


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a JSON Lines file, but for any that a crash has torn."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def append_event(exp_dir: Path, step: int, *, event: str, **details: Any) -> None:
    _append(exp_dir / EVENTS, {"event": event, "step": step, "time": time.time(), **details})


def count_incidents(exp_dir: Path) -> Counter[str]:
    names = (record.get("event", "") for record in read_records(exp_dir / EVENTS))
    return Counter(name for name in names if name not in _NOT_INCIDENTS)


def describe_incidents(exp_dir: Path) -> str:
    counts = ", ".join(f"{n} {name}" for name, n in sorted(count_incidents(exp_dir).items()))
    lines = [f"Incidents: {counts or 'none'}."]
    lost = [each for each in read_records(exp_dir / EVENTS) if each.get("event") == "set_aside"]
    times = Counter(each["utterance"] for each in lost)
    reasons = {each["utterance"]: each["reason"] for each in lost}
    lines += [f"  set aside {n}x: {name}: {reasons[name]}" for name, n in times.most_common(20)]
    if len(times) > 20:
        lines.append(f"  and {len(times) - 20} more utterances, named in {EVENTS}")
    return "\n".join(lines)


class Records:
    """Rank 0's records. Until `open`, as on every other rank, it writes nothing."""

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self._board: Board | None = None
        self._counts: Counter[str] = Counter()

    def open(self, step: int) -> None:
        """Go on after `step`, dropping what was written about updates that will be redone."""
        lost = _truncate(self.exp_dir / METRICS, step)
        kept = [
            record
            for record in read_records(self.exp_dir / EVENTS)
            if record.get("event") not in _UNDONE_BY_A_RESUME or (step and record["step"] <= step)
        ]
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
            _append(self.exp_dir / METRICS, metrics)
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
        append_event(self.exp_dir, step, event=event, **details, message=message)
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
            for name in (METRICS, EVENTS):
                files.sync(self.exp_dir / name)

    def close(self) -> None:
        if self._board:
            self._board.close()
            self._board = None


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    plain = {k: None if type(v) is float and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(plain, ensure_ascii=False) + "\n"


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and "step" in record else None


def _truncate(path: Path, step: int) -> int:
    """Cut the metrics after `step`; return how many lines that took away."""
    path.touch()
    size = end = lost = 0
    with path.open("rb") as file:
        for line in file:
            size += len(line)
            if (record := _parse(line)) and line.endswith(b"\n"):
                lost += record["step"] > step
                end = end if lost else size
    if lost and not step:
        shutil.copyfile(path, f"{path}.old")
    os.truncate(path, end)
    return lost
