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
from asr_core.errors import Ended, Stopped
from asr_core.launcher import inheritance, settings
from asr_core.launcher.endings import noting_endings
from asr_core.launcher.settings import C
from asr_core.launcher.spawn import spawn_ranks
from asr_core.records import status
from asr_core.system import processes


@dataclass
class Task(Generic[C]):
    """The recipe's function, with what it takes. It never leaves the process of its script."""

    function: Callable[[C], Any]
    schema: type[C]
    stage: str
    is_running: bool = False
    has_composed: bool = False  # from then on, this notes an ending in the job's own exp_dir

    def run(self, composed: DictConfig) -> Any:
        gc.collect()  # the model of the sweep's previous job
        cfg = self._configure(composed)
        self.is_running = self.has_composed = True
        spawns = cfg.distributed.nproc > 1 and self.stage != "prepare" and not rendezvous.is_rank()
        with noting_endings(Path(cfg.exp_dir) if self._writes_status else None):
            if name := processes.stop_signal():  # Hydra has swallowed its exception
                raise Stopped(f"Received {name}.")
            if spawns:
                result = spawn_ranks(self.function, cfg, writes_status=self._writes_status)
            else:
                result = self.function(cfg)
        self.is_running = False
        return result

    def run_request(self, request: tuple[DictConfig, dict[str, Any]]) -> Any:
        """As `Job` sends it from another process."""
        setup_globals()
        composed, hydra = request
        HydraConfig.instance().cfg = OmegaConf.create({"hydra": hydra})  # type: ignore[assignment]
        return self.run(composed)

    @property
    def _writes_status(self) -> bool:
        return self.stage == "train" and current_rank() == 0

    def note_ending(self, exp_dir: object, ending: Ended) -> None:
        """Scripts around torchrun learn of a bad config from `status.json` alone."""
        if self._writes_status and exp_dir and "$" not in str(exp_dir):
            folder = Path(str(exp_dir)).expanduser()
            status.write_status_if_free(folder, ending.status, str(ending))

    def _configure(self, composed: DictConfig) -> C:
        command = inheritance.Command.of(HydraConfig.get())
        inherit = inheritance.for_decoding if self.stage == "decode" else inheritance.for_training
        try:
            cfg = inherit(composed, self.schema, command)
            if cfg.given and self.stage == "prepare":  # training says this in its own log
                cfg.given.announce()
            cfg.check_installed(self.stage)
            if self.stage != "prepare":
                slurm.require_nproc_agrees(cfg.distributed.nproc)
            return cfg
        except (Ended, OmegaConfBaseException) as error:
            if isinstance(error, OmegaConfBaseException) and processes.stop_signal():
                raise
            ending = error if isinstance(error, Ended) else settings.explain(error, self.schema)
            exp_dir = OmegaConf.select(composed, "exp_dir", throw_on_resolution_failure=False)
            self.note_ending(exp_dir, ending)
            self.has_composed = True
            raise ending from None
