"""What Hydra calls for each job. A launcher's process imports this, so it must not import torch."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from asr_core.errors import BY_STATUS, Ended, Refused, Stopped
from asr_core.launcher import naming
from asr_core.launcher.remote_jobs import Script
from asr_core.system import logs

log = logging.getLogger(__name__)


class PastHydra(BaseException):
    """Carries an ending. Hydra would call an `Exception` an error, and go on with the next job."""


class Job:
    """A launcher may pickle it, and it then arrives without its task."""

    def __init__(
        self, task: Callable[[DictConfig], Any], stage: str, command: list[str], rank: int
    ) -> None:
        self._task: Callable[[DictConfig], Any] | None = task
        self._stage, self._command, self._rank, self._script = stage, command, rank, Script()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None}

    def __call__(self, composed: DictConfig) -> Any:
        hydra = HydraConfig.get()
        if self._task and hydra.mode != RunMode.MULTIRUN:
            try:
                return self._task(composed)
            except Ended as ending:
                raise PastHydra(ending) from None
        logs.log_to_screen(self._rank)
        self._place(composed, naming.swept(hydra.overrides.task, self._command))
        worst = _worst_score(hydra.sweeper)
        try:
            result = self._task(composed) if self._task else self._run_apart(composed)
        except Stopped as stop:
            if self._task:
                raise PastHydra(stop) from None
            raise
        except Ended as ending:
            log.warning(f"The job in {composed.exp_dir} has ended: {ending}")
            # Hydra keeps the error while it runs the other jobs, so it must not hold the model.
            failure = BY_STATUS[ending.status](str(ending))
        else:
            is_no_score = isinstance(result, float) and math.isnan(result)
            return worst if worst and is_no_score else result
        if worst is None:
            raise failure
        return worst

    def _place(self, composed: DictConfig, swept: list[str]) -> None:
        exp_dir = Path(str(composed.exp_dir))
        if self._stage != "decode":
            composed.exp_dir = str(exp_dir / naming.job_name(swept))
            return
        run, others = naming.find_run(exp_dir, swept)
        names = [composed.decode.name, naming.job_name(others)]
        composed.exp_dir = str(run)
        composed.decode.name = "__".join(str(name) for name in names if name) or None

    def _run_apart(self, composed: DictConfig) -> Any:
        hydra: Any = HydraConfig.get()
        launcher = hydra.launcher
        if launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1) > 1:
            raise Refused(
                "Each job of a sweep is one task on one node. For several GPUs set "
                "hydra.launcher.gpus_per_node and distributed.nproc."
            )
        return self._script.run_job((composed, OmegaConf.to_container(hydra, enum_to_str=True)))


def _worst_score(sweeper: DictConfig) -> Any:
    """For a sweeper with a direction, such as Optuna's, which one failed trial would end."""

    def worst(direction: object) -> float:
        return -math.inf if "maximize" in str(direction) else math.inf

    if (direction := sweeper.get("direction")) is None:
        return None
    return list(map(worst, direction)) if OmegaConf.is_list(direction) else worst(direction)
