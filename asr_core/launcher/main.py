"""Running a recipe's function under Hydra: once, or for each job of a sweep."""

import gc
import inspect
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core.distributed import native, slurm
from asr_core.distributed.group import current_rank
from asr_core.distributed.loss import PeerLost
from asr_core.errors import Ended, Failed, Refused, require_linux
from asr_core.launcher import remote_jobs, settings
from asr_core.launcher.endings import translate_errors
from asr_core.launcher.jobs import HydraBypass, Job
from asr_core.launcher.quoting import add_pluses, add_quotes
from asr_core.launcher.settings import C
from asr_core.launcher.task import Task
from asr_core.system import logs, processes
from asr_core.system.resources import CONF


def launch(
    task: Callable[[C], Any],
    schema: type[C],
    *,
    stage: str = "train",
    defaults: str = "defaults.yaml",
) -> None:
    """Compose a config from the command line, run a function on it, and exit if that ends early.

    Args:
        task: The function. The folder of its file is the recipe, whose own `conf/` is searched
            before the library's. What it returns on rank 0 goes to Hydra's sweeper.
        schema: The config's dataclass: `RunConfig`, or a subclass of it.
        stage: "prepare" (one process), "train" (ranks), or "decode" (ranks, with the config of
            the run in `exp_dir`).
        defaults: The name of a file in the recipe, whose settings go over `conf/config.yaml`.
    """
    if stage not in ("prepare", "train", "decode"):
        raise ValueError(f"stage must be prepare, train or decode, not {stage!r}.")
    slurm.adopt_task()
    logs.log_to_screen(current_rank())
    gc.freeze()  # torch's objects last for ever, and skipping them makes each collection quick.
    recipe = Task(task, schema, stage)
    argv = sys.argv
    try:
        require_linux()
        processes.stop_on_signals(first=remote_jobs.stop_jobs)
        with translate_errors():
            _run_under_hydra(recipe, Path(inspect.getfile(task)).resolve().parent, defaults)
    except HydraBypass as bypass:
        _exit(bypass.args[0])
    except Ended as ending:
        if not recipe.has_composed:
            exp_dirs = [word.partition("=")[2] for word in argv if word.startswith("exp_dir=")]
            recipe.record_ending(exp_dirs[-1] if exp_dirs else None, ending)
        _exit(ending)
    native.exit_with(0)


def _run_under_hydra(recipe: Task[C], folder: Path, defaults: str) -> None:
    schema = recipe.schema
    stage = recipe.stage
    if remote_jobs.serve(recipe.run_request):
        return
    if {"TORCHELASTIC_RUN_ID", "ASR_RUN_SH"} & set(os.environ):
        processes.die_with_parent(os.getppid())
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then lets errors through to this function.
    argv = sys.argv
    dict_keys = settings.dict_keys(schema)
    command = [add_pluses(add_quotes(word), dict_keys) for word in argv[1:]]
    job = Job(recipe.run, stage, command, current_rank())
    sys.argv = [argv[0], *command]

    def run_job(composed: DictConfig) -> Any:
        return job(composed)

    try:
        _register_configs(schema, folder, folder / defaults)
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(run_job)()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if recipe.is_running:
            raise
        raise settings.explain_error(error, schema) from None


class _RecipeSearchPath(SearchPathPlugin):
    """A plugin that has Hydra search the recipe's `conf/` first."""

    folder: Path

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder.is_dir():
            search_path.prepend("recipe", f"file://{self.folder}")


def _register_configs(schema: type[C], recipe: Path, path: Path) -> None:
    defaults = OmegaConf.load(path) if path.exists() else OmegaConf.create()
    store = ConfigStore.instance()
    store.store(name="schema", node=settings.plain_defaults(schema))
    store.store(name="recipe_defaults", node=OmegaConf.merge({"recipe": recipe.name}, defaults))
    _RecipeSearchPath.folder = recipe / "conf"
    Plugins.instance().register(_RecipeSearchPath)


def _exit(ending: Ended) -> NoReturn:
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # The ranks share most endings, so rank 0 alone prints them. But a rank may fail by itself, and
    # a machine may have a reason of its own to refuse, such as its GPUs.
    is_rank_specific = isinstance(ending, Failed) and not isinstance(ending, PeerLost)
    is_machine_specific = isinstance(ending, Refused) and os.environ.get("LOCAL_RANK") == "0"
    if current_rank() == 0 or is_rank_specific or is_machine_specific:
        with suppress(OSError):  # The output may go to the disk that is full.
            print(f"{ending.status.capitalize()}: {ending}", file=sys.stderr)
    native.exit_with(ending.exit_code)
    sys.exit(ending.exit_code)
