"""From the config that Hydra has composed to the result of the recipe's function."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core.distributed import rendezvous, slurm
from asr_core.distributed.group import current_rank
from asr_core.errors import Ended
from asr_core.launcher import inheritance, settings, units
from asr_core.launcher.endings import record_early_ending
from asr_core.launcher.settings import C
from asr_core.launcher.spawn import spawn_ranks
from asr_core.records import status
from asr_core.system import processes
from asr_core.system.stack import call_with_stack_reserved


@dataclass
class Task(Generic[C]):
    """The recipe's function, with its schema and stage. It never leaves its script's process."""

    function: Callable[[C], Any]
    schema: type[C]
    stage: str
    is_running: bool = False
    has_composed: bool = False  # From then on, endings are recorded in the job's own exp_dir.

    def run(self, composed: DictConfig) -> Any:
        """Check the `composed` config, run the function on its ranks, and return the result."""
        gc.collect()  # This frees the model of the sweep's previous job.
        cfg = self._configure(composed)
        self.is_running = True
        self.has_composed = True
        spawns = cfg.distributed.nproc > 1 and self.stage != "prepare" and not rendezvous.is_rank()
        with record_early_ending(Path(cfg.exp_dir) if self._writes_status else None):
            processes.raise_if_stopped()
            if spawns:
                result = spawn_ranks(self.function, cfg, trains=self._writes_status)
            else:
                result = call_with_stack_reserved(lambda: self.function(cfg))
        self.is_running = False
        return result

    def run_request(self, request: tuple[DictConfig, dict[str, Any]]) -> Any:
        """Run a `request` that `Job` has sent from another process: its config and Hydra's."""
        setup_globals()
        composed, hydra = request
        HydraConfig.instance().cfg = OmegaConf.create({"hydra": hydra})  # type: ignore[assignment]
        return self.run(composed)

    @property
    def _writes_status(self) -> bool:
        return self.stage == "train" and current_rank() == 0

    def record_ending(self, exp_dir: object, ending: Ended) -> None:
        """Write `ending` to the status in `exp_dir`, unless that is unknown or unresolved.

        Scripts around torchrun learn of a bad config from `status.json` alone.
        """
        if self._writes_status and exp_dir and "$" not in str(exp_dir):
            folder = Path(str(exp_dir)).expanduser()
            status.write_status_if_free(folder, ending.status, str(ending))

    def _configure(self, composed: DictConfig) -> C:
        command = inheritance.Command.from_hydra(HydraConfig.get())
        inherit = inheritance.for_decoding if self.stage == "decode" else inheritance.for_training
        try:
            units.restore_own_defaults(composed, command)
            cfg = inherit(composed, self.schema, command)
            if cfg.given and self.stage == "prepare":  # Training says this in its own log.
                cfg.given.announce()
            cfg.check_installed(self.stage)
            if self.stage != "prepare":
                slurm.require_nproc_agrees(cfg.distributed.nproc)
            return cfg
        except (Ended, OmegaConfBaseException) as error:
            if processes.as_stop(error):
                raise
            if isinstance(error, Ended):
                ending = error
            else:
                ending = settings.explain_error(error, self.schema)
            exp_dir = OmegaConf.select(composed, "exp_dir", throw_on_resolution_failure=False)
            self.record_ending(exp_dir, ending)
            self.has_composed = True
            raise ending from None
