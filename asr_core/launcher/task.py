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

from asr_core.distributed import rendezvous
from asr_core.distributed.group import current_rank
from asr_core.errors import Refused
from asr_core.launcher import naming, settings
from asr_core.launcher.settings import C
from asr_core.launcher.spawn import spawn_ranks
from asr_core.records import status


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

    def run_request(self, request: tuple[DictConfig, dict[str, Any]]) -> Any:
        """As `Job` sends it from another process."""
        setup_globals()
        composed, hydra = request
        HydraConfig.instance().cfg = OmegaConf.create({"hydra": hydra})  # type: ignore[assignment]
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
