"""TensorBoard's event file."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from asr_core.storage.disk import Appender


class Board:
    """A new event file in `folder`.

    It is written at once, whereas the thread of `SummaryWriter` can lose steps or die unnoticed.
    With `first_step`, TensorBoard forgets what earlier starts have written from that step on.
    """

    def __init__(self, folder: Path, first_step: int | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():017.6f}.{os.getpid()}"
        self._writer = RecordWriter(Appender(folder / name))
        self._write(file_version="brain.Event:2")
        if first_step is not None:
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, points: dict[str, float]) -> None:
        """Add the `points`, each under its tag, at `step`."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in points.items()]
        self._write(step=step, summary=Summary(value=values))

    def add_text(self, step: int, tag: str, text: str) -> None:
        """Add `text` under `tag` at `step`, indented so that it is not read as Markdown."""
        self._write(step=step, summary=text_pb(tag, "    " + text.replace("\n", "\n    ")))

    def close(self) -> None:
        """Write what a full disk has held back, if it fits by now."""
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
