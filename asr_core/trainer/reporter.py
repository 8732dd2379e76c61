"""From what the ranks have done to the lines of the run's records."""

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
from asr_core.trainer.transaction import Outcome

log = logging.getLogger(__name__)


class Reporter:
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
        self.make_room = memory.make_room_to_report
        self._adviser, self._config = adviser, config
        self._group, self._incidents, self._memory = group, incidents, memory
        self._display: Display | None = None

    def show_progress(self, step: int, last_step: int) -> None:
        self._display = Display(step, last_step, self._config.log_every_steps, self._group.is_main)

    def close(self) -> None:
        if self._display:
            self._display.close()

    def take_figures(self) -> dict[str, Any]:
        return {"peak_mb": self._memory.take_peak_mb(), "incidents": self._incidents.take()}

    def flush_incidents(self, step: int) -> None:
        """A collective."""
        self.incidents(step, *self._group.gather(self._incidents.take()))

    def incidents(self, step: int, *by_rank: list[Incident]) -> None:
        for incidents in by_rank:
            for incident in incidents:
                self.records.event(step, **incident)

    def validation(self, step: int, verdict: ValidationResult, ranking: Ranking) -> None:
        self.incidents(step, verdict.incidents)
        details = {
            **verdict.counts,
            "best_by": ranking.by,
            "higher_is_better": ranking.higher_is_better,
            "text_rules": verdict.text_rules,
        }
        message = f"step {step}  {self._dev_name}: {verdict.summary}"
        self.records.validation(step, verdict.scores, details, message, verdict.samples)

    def update(
        self,
        line: dict[str, Any],
        outcomes: list[Outcome],
        figures: list[dict[str, Any]],
        wall_seconds: float,
    ) -> float:
        """Complete a step's line from all ranks' work, and record it; return its audio seconds."""
        used = sorted(item for outcome in outcomes for item in outcome.used)
        audio_seconds = sum(item.seconds for item in used)
        seconds = [each["seconds"] for each in figures]
        line = {name: value for name, value in line.items() if not isinstance(value, Tensor)} | {
            "audio_seconds": round(audio_seconds, 3),
            "wall_seconds": round(wall_seconds, 6),
            "data_wait_seconds": round(max(parts["loading"] for parts in seconds), 6),
            **timing.split(wall_seconds, seconds),
            "padding": round(abs(1 - audio_seconds / sum(e.padded_seconds for e in outcomes)), 4),
            "micro_batches": sum(outcome.micro_batches for outcome in outcomes),
            "oom_retries": sum(each["retries"] for each in figures),
            "peak_memory_mb": round(max(each["peak_mb"] for each in figures), 1),
        }
        # Unlike our other names, this is one that a recipe may have for a metric of its own.
        line.setdefault("accelerated", all(outcome.accelerated for outcome in outcomes))
        if self._config.log_utterances:
            ids = {item: name for outcome in outcomes for item, name in outcome.ids.items()}
            line["utterances"] = [ids[item] for item in used]
        self.records.update(line)
        if self._display:
            self._display.update(line)
        if advice := self._adviser.advice(line):
            log.warning(advice)
        return audio_seconds
