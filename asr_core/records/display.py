"""Progress for a person: a bar on a terminal, and plain lines otherwise."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

from asr_core.records.journal import custom_metric_names

log = logging.getLogger(__name__)
_MAX_CUSTOM_METRICS = 3
_MAX_SILENCE_SECONDS = 60


class Display:
    """The progress bar, and the log lines that average the recent updates.

    Args:
        first_step: The number of updates that were made before this start.
        last_step: The step at which the run finishes.
        every_steps: The interval between log lines. There is also at least one a minute.
        shown: Whether this rank draws the bar, if it has a terminal.
    """

    def __init__(self, first_step: int, last_step: int, every_steps: int, shown: bool) -> None:
        self._first_step = first_step
        self._last_step = last_step
        self._every_steps = every_steps
        self._started_at = time.monotonic()
        self._logged_at = self._started_at
        self._recent: list[dict[str, Any]] = []
        self._bar = tqdm(
            total=last_step,
            initial=first_step,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            disable=not (shown and sys.stderr.isatty()),
        )

    def forecast(self, step: int) -> dict[str, Any]:
        """Return the run's `last_step`, and the `remaining_seconds` from `step` until then.

        The pace is that of this start so far, with its validations and saves.
        """
        seconds_per_step = (time.monotonic() - self._started_at) / (step - self._first_step)
        last_step = max(step, self._last_step)  # Epochs may have more updates than was estimated.
        remaining = seconds_per_step * (last_step - step)
        return {"last_step": last_step, "remaining_seconds": round(remaining, 1)}

    def update(self, metrics: dict[str, Any]) -> None:
        """Advance the bar by the update that has these `metrics`, and log a line if one is due."""
        step = metrics["step"]
        now = time.monotonic()
        self._recent.append(metrics)
        postfix = f"epoch {metrics['epoch']}, loss {metrics['loss']:.3f}"
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update()
        is_due = step in (self._first_step + 1, self._last_step) or step % self._every_steps == 0
        if is_due or now - self._logged_at >= _MAX_SILENCE_SECONDS:
            line = self._format_line(metrics)
            # Beside a bar the line goes to the log file alone.
            log.info(line, extra={"on_screen": self._bar.disable})
            self._recent = []
            self._logged_at = now

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()

    def _format_line(self, last: dict[str, Any]) -> str:
        def total(key: str) -> float:
            return float(sum(metrics[key] for metrics in self._recent))

        count = len(self._recent)
        wall_seconds = total("wall_seconds")
        names = [
            name
            for name in custom_metric_names(last)
            if all(name in metrics for metrics in self._recent)
        ]
        custom = [f"{name} {total(name) / count:.4g}" for name in names[:_MAX_CUSTOM_METRICS]]
        fields = [
            f"step {last['step']}/{last['last_step']}",
            f"epoch {last['epoch']}",
            f"loss {total('loss') / count:.4f}",
            *custom,
            f"lr {last['lr']:.2e}",
            f"{total('audio_seconds') / wall_seconds:.1f} audio s/s",
            f"padding {total('padding') / count:.0%}",
            f"data wait {total('data_wait_seconds') / wall_seconds:.0%}",
            f"device {total('device_seconds') / wall_seconds:.0%}",
            f"{last['peak_memory_mb']:.0f} MB",
            f"{tqdm.format_interval(last['remaining_seconds'])} left",
        ]
        return "  ".join(fields)
