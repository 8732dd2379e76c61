"""What Hydra calls for each job. A launcher's process imports this, so it must not import torch."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from asr_core.errors import Ended, Refused, Stopped
from asr_core.launcher import naming
from asr_core.launcher.remote_jobs import SweepCommand
from asr_core.system import logs, processes

log = logging.getLogger(__name__)


class HydraBypass(BaseException):
    """A wrapper that carries an ending past Hydra.

    Hydra would report an `Exception` as an error, and go on with the next job.
    """


class Job:
    """The callable that Hydra runs for each composed config.

    A launcher such as joblib pickles it. It then arrives without its task, and runs the recipe's
    script again to get one.

    Args:
        task: Runs the recipe's function on a composed config.
        stage: "prepare", "train" or "decode".
        command: The arguments of the command line, which tell the swept keys from the fixed ones.
        rank: This process's rank.
    """

    def __init__(
        self, task: Callable[[DictConfig], Any], stage: str, command: list[str], rank: int
    ) -> None:
        self._task: Callable[[DictConfig], Any] | None = task
        self._stage = stage
        self._command = command
        self._rank = rank
        self._sweep_command = SweepCommand()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None}

    def __call__(self, composed: DictConfig) -> Any:
        hydra = HydraConfig.get()
        if self._task and hydra.mode != RunMode.MULTIRUN:
            try:
                return self._task(composed)
            except Ended as ending:
                raise HydraBypass(ending) from None
        logs.log_to_screen(self._rank)
        self._set_output_folder(
            composed, naming.swept_overrides(hydra.overrides.task, self._command)
        )
        worst = _worst_score(hydra.sweeper)
        try:
            with processes.ending_as_stop():
                result = self._task(composed) if self._task else self._run_in_subprocess(composed)
        except Stopped as stop:
            if self._task:
                raise HydraBypass(stop) from None
            raise
        except Ended as ending:
            log.warning(f"The job in {composed.exp_dir} has ended: {ending}")
            # Hydra keeps the error while it runs the other jobs, so it must not hold the model.
            failure = ending.as_plain()
        else:
            is_nan = isinstance(result, float) and math.isnan(result)
            return worst if worst and is_nan else result
        if worst is None:
            raise failure
        return worst

    def _set_output_folder(self, composed: DictConfig, swept: list[str]) -> None:
        """Give the job its own `exp_dir`, or when decoding its run and its own `decode.name`."""
        exp_dir = Path(str(composed.exp_dir))
        if self._stage != "decode":
            composed.exp_dir = str(exp_dir / naming.job_name(swept))
            return
        run, others = naming.find_run(exp_dir, swept)
        names = [composed.decode.name, naming.job_name(others)]
        composed.exp_dir = str(run)
        composed.decode.name = "__".join(str(name) for name in names if name) or None

    def _run_in_subprocess(self, composed: DictConfig) -> Any:
        hydra: Any = HydraConfig.get()
        launcher = hydra.launcher
        if launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1) > 1:
            raise Refused(
                "Each job of a sweep is one task on one node. For several GPUs set "
                "hydra.launcher.gpus_per_node and distributed.nproc."
            )
        return self._sweep_command.run_job(
            (composed, OmegaConf.to_container(hydra, enum_to_str=True))
        )


def _worst_score(sweeper: DictConfig) -> Any:
    """Return the score of a failed trial, or None if the sweeper has no direction.

    A sweeper that has one, such as Optuna, would end at the first trial that raises an error.
    """

    def worst(direction: object) -> float:
        return -math.inf if "maximize" in str(direction) else math.inf

    direction = sweeper.get("direction")
    if direction is None:
        return None
    return [worst(each) for each in direction] if OmegaConf.is_list(direction) else worst(direction)
