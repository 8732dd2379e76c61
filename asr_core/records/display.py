"""Progress for a person: a bar on a terminal, plain lines otherwise."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

from asr_core.records.journal import own_metrics

log = logging.getLogger(__name__)
_MOST_METRICS = 3  # of the recipe's own
_LONGEST_SILENCE_SECONDS = 60


class Display:
    def __init__(self, first_step: int, last_step: int, every_steps: int, shown: bool) -> None:
        self._first_step, self._last_step, self._every_steps = first_step, last_step, every_steps
        self._started = self._last_line = time.monotonic()
        self._recent: list[dict[str, Any]] = []
        self._bar = tqdm(
            total=last_step,
            initial=first_step,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            disable=not (shown and sys.stderr.isatty()),
        )

    def update(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self._recent.append(metrics)
        self._bar.set_postfix_str(f"epoch {metrics['epoch']}, loss {metrics['loss']:.3f}", False)
        self._bar.update()
        landmark = step in (self._first_step + 1, self._last_step) or step % self._every_steps == 0
        if landmark or now - self._last_line >= _LONGEST_SILENCE_SECONDS:
            left = (now - self._started) / (step - self._first_step) * (self._last_step - step)
            # Beside a bar the line goes to the log file alone.
            log.info(self._line(metrics, max(0, left)), extra={"on_screen": self._bar.disable})
            self._recent, self._last_line = [], now

    def close(self) -> None:
        self._bar.close()

    def _line(self, last: dict[str, Any], seconds_left: float) -> str:
        def total(key: str) -> float:
            return float(sum(metrics[key] for metrics in self._recent))

        count, wall = len(self._recent), total("wall_seconds")
        names = [x for x in own_metrics(last) if all(x in each for each in self._recent)]
        own = "".join(f"{name} {total(name) / count:.4g}  " for name in names[:_MOST_METRICS])
        return (
            f"step {last['step']}/{self._last_step}  epoch {last['epoch']}  "
            f"loss {total('loss') / count:.4f}  {own}lr {last['lr']:.2e}  "
            f"{total('audio_seconds') / wall:.1f} audio s/s  "
            f"padding {total('padding') / count:.0%}  "
            f"data wait {total('data_wait_seconds') / wall:.0%}  "
            f"device {total('device_seconds') / wall:.0%}  "
            f"{last['peak_memory_mb']:.0f} MB  {tqdm.format_interval(seconds_left)} left"
        )
