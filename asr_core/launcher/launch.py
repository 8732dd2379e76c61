"""Running a recipe's function under Hydra: once, or for each job of a sweep."""

import gc
import hashlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core import logs, processes
from asr_core.distributed import rendezvous
from asr_core.distributed.group import PeerLost, current_rank
from asr_core.errors import BY_STATUS, Ended, Failed, Refused, Stopped
from asr_core.launcher import settings
from asr_core.launcher.quoting import with_quotes
from asr_core.launcher.settings import C
from asr_core.launcher.spawn import spawn_ranks, stop_on_signals
from asr_core.records import status
from asr_core.resources import CONF

log = logging.getLogger(__name__)
_LONGEST_NAME = 120


def launch(task: Callable[[C], Any], schema: type[C], *, stage: str = "train") -> None:
    """Compose a `schema` from the command line, run `task` on it, and exit if that ends early.

    The recipe is the folder of `task`'s file; its `defaults.yaml` goes over `conf/config.yaml`.
    `stage` is "prepare" (one process), "train" (ranks), or "decode" (ranks, with the config of
    the run in `exp_dir`). What `task` returns on rank 0 goes to Hydra's sweeper.
    """
    if stage not in ("prepare", "train", "decode"):
        raise ValueError(f"stage must be prepare, train or decode, not {stage!r}.")
    logs.log_to_screen(current_rank())
    stop_on_signals()
    gc.freeze()  # torch's objects last for ever; passing over them makes each collection quick
    if {"TORCHELASTIC_RUN_ID", "ASR_RUN_SH"} & set(os.environ):
        processes.die_with_parent(os.getppid())
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach this function
    typed, jobs = sys.argv, _Jobs(task, schema, stage)
    sys.argv = [typed[0], *map(with_quotes, typed[1:])]

    def run_job(composed: DictConfig) -> Any:
        return jobs.run(composed)

    try:
        _register(schema, Path(inspect.getfile(task)).resolve().parent)
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(run_job)()
    except Ended as ending:
        _exit(ending)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if jobs.is_running:
            raise
        refusal = settings.explain(error, schema)
        named = [each.partition("=")[2] for each in typed if each.startswith("exp_dir=")]
        jobs.note_refusal(named[-1] if named else None, refusal)
        _exit(refusal)


class _Jobs:
    def __init__(self, task: Callable[[C], Any], schema: type[C], stage: str) -> None:
        self._task, self._schema, self._stage = task, schema, stage
        self.is_running = False

    def run(self, composed: DictConfig) -> Any:
        cfg = self._configure(composed)
        gc.collect()  # the model of the sweep's previous job
        self.is_running = True
        try:
            if cfg.distributed.nproc > 1 and self._stage != "prepare" and not rendezvous.is_rank():
                result = spawn_ranks(self._task, cfg, writes_status=self._stage == "train")
            else:
                result = self._task(cfg)
        except Ended as ending:
            if isinstance(ending, Stopped) or HydraConfig.get().mode != RunMode.MULTIRUN:
                _exit(ending)
            log.warning(f"The job in {cfg.exp_dir} has ended: {ending}")
            # Hydra keeps the error while it runs the other jobs, so it must not hold the model.
            failure = BY_STATUS[ending.status](str(ending))
        else:
            self.is_running = False
            return result
        raise failure

    def note_refusal(self, exp_dir: str | None, refusal: Refused) -> None:
        """Scripts around torchrun learn of a bad config from `status.json` alone."""
        if self._stage == "train" and exp_dir and "$" not in exp_dir and current_rank() == 0:
            status.write_status_if_free(Path(exp_dir).expanduser(), refusal.status, str(refusal))

    def _configure(self, composed: DictConfig) -> Any:
        overrides = list(HydraConfig.get().overrides.task)
        given = set(map(_key, overrides))
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            composed.exp_dir = str(Path(composed.exp_dir, _job_name(overrides)))
            logs.log_to_screen(current_rank())
        try:
            if self._stage == "decode":
                composed = settings.inherit_run(composed, self._schema, given)
            cfg = settings.to_config(composed, self._schema, given)
            cfg.check_installed(self._stage)
            return cfg
        except (Refused, OmegaConfBaseException) as error:
            refusal = error if isinstance(error, Refused) else settings.explain(error, self._schema)
            exp_dir = OmegaConf.select(composed, "exp_dir", throw_on_resolution_failure=False)
            self.note_refusal(exp_dir, refusal)
            _exit(refusal)


def _register(schema: type[C], recipe: Path) -> None:
    path = recipe / "defaults.yaml"
    defaults = OmegaConf.load(path) if path.exists() else OmegaConf.create()
    store = ConfigStore.instance()
    store.store(name="schema", node=schema)
    store.store(name="recipe_defaults", node=OmegaConf.merge({"recipe": recipe.name}, defaults))


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _job_name(overrides: list[str]) -> str:
    """The swept overrides alone, so a job keeps its folder when `train.max_steps` is raised."""
    arguments = [each for each in sys.argv[1:] if "=" in each and not each.startswith("-")]
    parsed = OverridesParser.create().parse_overrides(arguments)
    fixed = {each.key_or_group for each in parsed if not each.is_sweep_override()}
    swept = [each for each in overrides if _key(each) not in {*fixed, "exp_dir"}]
    name = "__".join(sorted(each.lstrip("+") for each in swept)).replace("=", "-")
    safe = re.sub(r"[^\w.+-]", "_", name)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _exit(ending: Ended) -> NoReturn:
    # The ranks share most endings, and one voice is enough.
    if current_rank() == 0 or (isinstance(ending, Failed) and not isinstance(ending, PeerLost)):
        print(f"{ending.status.capitalize()}: {ending}", file=sys.stderr)
    sys.exit(ending.exit_code)
