"""Turning the ranks' work into metrics, events and the progress display."""

import logging
from typing import Any

from torch import Tensor

from asr_core.checkpoint.ranking import Ranking
from asr_core.config import TrainConfig
from asr_core.distributed.group import Group
from asr_core.evaluation.validation import ValidationResult
from asr_core.records import timing
from asr_core.records.display import Display
from asr_core.records.journal import Records
from asr_core.run.incidents import Incident, Incidents
from asr_core.run.memory import Memory
from asr_core.trainer.transaction import LocalResult

log = logging.getLogger(__name__)


class Reporter:
    """The trainer's link to the run's records. Only rank 0 writes them."""

    def __init__(
        self,
        records: Records,
        adviser: timing.Adviser,
        dev_name: str,
        config: TrainConfig,
        group: Group,
        incidents: Incidents,
        memory: Memory,
    ) -> None:
        self._dev_name = dev_name
        self.records = records
        self.report = incidents.report
        self.free_memory_for_report = memory.lift_cap
        self._adviser = adviser
        self._config = config
        self._group = group
        self._incidents = incidents
        self._memory = memory
        self._display: Display | None = None

    def show_progress(self, step: int, last_step: int) -> None:
        """Start the progress display at `step`, for a run that ends at `last_step`."""
        self._display = Display(step, last_step, self._config.log_every_steps, self._group.is_main)

    def close(self) -> None:
        """End the progress display."""
        if self._display:
            self._display.close()

    def take_stats(self) -> dict[str, Any]:
        """Return this rank's peak memory and incidents since the last call."""
        return {"peak_mb": self._memory.take_peak_mb(), "incidents": self._incidents.take()}

    def flush_incidents(self, step: int) -> None:
        """Record the pending incidents of all ranks at `step`. All ranks must call this."""
        self.record_incidents(step, self._group.gather(self._incidents.take()))

    def record_incidents(self, step: int, by_rank: list[list[Incident]]) -> None:
        """Record the incidents in `by_rank`, which has a list for each rank, at `step`."""
        for incidents in by_rank:
            for incident in incidents:
                self.records.event(step, **incident)

    def record_validation(self, step: int, result: ValidationResult, ranking: Ranking) -> None:
        """Record the `result` of the validation at `step`, and the `ranking` that is in use."""
        self.record_incidents(step, [result.incidents])
        details = {
            **result.counts,
            "best_by": ranking.by,
            "higher_is_better": ranking.higher_is_better,
            "text_rules": result.text_rules,
        }
        message = f"step {step}  {self._dev_name}: {result.summary}"
        self.records.validation(step, result.scores, details, message, result.samples)

    def record_update(
        self,
        line: dict[str, Any],
        results: list[LocalResult],
        stats: list[dict[str, Any]],
        wall_seconds: float,
    ) -> float:
        """Record an update in metrics.jsonl, and return its seconds of audio.

        Args:
            line: The step, the epoch and the metrics. Those that are tensors are left out.
            results: The local work of each rank.
            stats: The timings, retries and peak memory of each rank.
            wall_seconds: The time that the update has taken.
        """
        used = sorted(item for result in results for item in result.used)
        audio_seconds = sum(item.seconds for item in used)
        seconds = [each["seconds"] for each in stats]
        padded_seconds = sum(result.padded_seconds for result in results)
        line = {name: value for name, value in line.items() if not isinstance(value, Tensor)}
        line |= {
            "audio_seconds": round(audio_seconds, 3),
            "wall_seconds": round(wall_seconds, 6),
            "data_wait_seconds": round(max(parts["loading"] for parts in seconds), 6),
            **timing.split_update_time(wall_seconds, seconds),
            "padding": round(abs(1 - audio_seconds / padded_seconds), 4),
            "micro_batches": sum(result.micro_batches for result in results),
            "oom_retries": sum(each["retries"] for each in stats),
            "peak_memory_mb": round(max(each["peak_mb"] for each in stats), 1),
        }
        # Unlike the names above, this one is not reserved, so a recipe's metric takes precedence.
        line.setdefault("accelerated", all(result.accelerated for result in results))
        if self._config.log_utterances:
            ids = {item: name for result in results for item, name in result.ids.items()}
            line["utterances"] = [ids[item] for item in used]
        if self._display:
            line |= self._display.forecast(line["step"])
            self._display.update(line)
        self.records.update(line)
        advice = self._adviser.advise(line)
        if advice:
            log.warning(advice)
        return audio_seconds
