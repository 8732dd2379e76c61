"""One job, from the config that Hydra has composed to the result of the recipe's function."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core import logs
from asr_core.distributed import rendezvous
from asr_core.distributed.group import current_rank
from asr_core.errors import BY_STATUS, Ended, Refused, Stopped
from asr_core.launcher import naming, settings
from asr_core.launcher.apart import Script
from asr_core.launcher.settings import C
from asr_core.launcher.spawn import spawn_ranks
from asr_core.records import status

log = logging.getLogger(__name__)


class SweepStopped(BaseException):
    """Gets past Hydra, which after an `Exception` would go on with the next job."""


@dataclass
class Task(Generic[C]):
    """The recipe's function, with what it takes. It never leaves the process of its script."""

    function: Callable[[C], Any]
    schema: type[C]
    stage: str
    is_running: bool = False

    def run(self, composed: DictConfig) -> Any:
        cfg = self._configure(composed)
        gc.collect()  # the model of the sweep's previous job
        self.is_running = True
        if cfg.distributed.nproc > 1 and self.stage != "prepare" and not rendezvous.is_rank():
            result = spawn_ranks(self.function, cfg, writes_status=self.stage == "train")
        else:
            result = self.function(cfg)
        self.is_running = False
        return result

    def run_request(self, request: tuple[DictConfig, Any]) -> Any:
        """As `Job` sends it from another process."""
        setup_globals()
        composed, HydraConfig.instance().cfg = request
        return self.run(composed)

    def note_refusal(self, exp_dir: object, refusal: Refused) -> None:
        """Scripts around torchrun learn of a bad config from `status.json` alone."""
        if self.stage == "train" and exp_dir and "$" not in str(exp_dir) and current_rank() == 0:
            folder = Path(str(exp_dir)).expanduser()
            status.write_status_if_free(folder, refusal.status, str(refusal))

    def _configure(self, composed: DictConfig) -> C:
        given = set(map(naming.key_of, HydraConfig.get().overrides.task))
        try:
            if self.stage == "decode":
                composed = settings.inherit_run(composed, self.schema, given)
            cfg = settings.to_config(composed, self.schema, given)
            cfg.check_installed(self.stage)
            return cfg
        except (Refused, OmegaConfBaseException) as error:
            refusal = error if isinstance(error, Refused) else settings.explain(error, self.schema)
            exp_dir = OmegaConf.select(composed, "exp_dir", throw_on_resolution_failure=False)
            self.note_refusal(exp_dir, refusal)
            raise refusal from None


class Job:
    """What Hydra calls. A launcher may pickle it, and it then arrives without its task."""

    def __init__(self, task: Task[Any], command: list[str]) -> None:
        self._task: Task[Any] | None = task
        self._stage, self._command, self._script = task.stage, command, Script()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None}

    def __call__(self, composed: DictConfig) -> Any:
        hydra = HydraConfig.get()
        if self._task and hydra.mode != RunMode.MULTIRUN:
            return self._task.run(composed)
        logs.log_to_screen(current_rank())
        self._place(composed, naming.swept(hydra.overrides.task, self._command))
        worst = _worst_score(hydra.sweeper)
        try:
            result = self._task.run(composed) if self._task else self._run_apart(composed)
        except Stopped as stop:
            if self._task:
                raise SweepStopped(stop) from None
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
        launcher = HydraConfig.get().launcher
        if launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1) > 1:
            raise Refused(
                "Each job of a sweep is one task on one node. For several GPUs set "
                "hydra.launcher.gpus_per_node and distributed.nproc."
            )
        return self._script.run_job((composed, HydraConfig.instance().cfg))


def _worst_score(sweeper: DictConfig) -> Any:
    """For a sweeper with a direction, such as Optuna's, which one failed trial would end."""

    def worst(direction: object) -> float:
        return -math.inf if "maximize" in str(direction) else math.inf

    if (direction := sweeper.get("direction")) is None:
        return None
    return list(map(worst, direction)) if OmegaConf.is_list(direction) else worst(direction)
