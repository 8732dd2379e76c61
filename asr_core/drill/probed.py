"""`probed ORDERS SCRIPT [overrides]`: the user's script, as a short run in the drill's folder.

The settings are changed once they have been composed and checked. So the user's own are refused
as in a real run, and no key of the recipe's needs to be known.
"""

import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

from asr_core.config import RunConfig
from asr_core.drill import probes
from asr_core.drill.orders import SAVE_EVERY, UPDATES, VALIDATE_EVERY, Orders
from asr_core.drill.patching import around
from asr_core.errors import Refused
from asr_core.launcher import settings, task
from asr_core.models.loading import open_model
from asr_core.records import status
from asr_core.storage import files
from asr_core.system import processes

_BRIEF = {
    "train.max_epochs": None,
    "train.max_minutes": None,
    "train.validate_every_steps": VALIDATE_EVERY,
    "train.validate_every_epochs": None,
    "train.log_utterances": True,
    "checkpoint.every_steps": SAVE_EVERY,
    "checkpoint.every_minutes": None,
    "checkpoint.keep_last": 3,
    "checkpoint.keep_best": 0,
    "checkpoint.background": False,  # so that it is certain which checkpoint a kill leaves
}


def main() -> None:
    orders, script = Orders.from_json(sys.argv[1]), Path(sys.argv[2])
    processes.die_with_parent(orders.parent)
    _set_environment(orders)
    around(settings, "to_config", partial(_configure, orders))
    around(status, "write_status_if_free", partial(_write_status, orders))
    around(task, "spawn_ranks", partial(_spawn_ranks, orders))
    probes.install(orders)
    sys.argv = [str(script), *_as_one_run(sys.argv[3:])]  # as `python SCRIPT` has them
    sys.path[: int(sys.path[0] == os.getcwd())] = [str(script.resolve().parent)]
    runpy.run_path(str(script), run_name="__main__")


def _as_one_run(arguments: list[str]) -> list[str]:
    """A sweep, or Hydra's own folder, might write to the user's exp_dir.

    Hydra takes the last value of a key, and wants no flag between two overrides.
    """
    ends = (n for n, each in enumerate(arguments, 1) if "=" in each and not each.startswith("-"))
    end = max(ends, default=len(arguments))
    return [*arguments[:end], "hydra.mode=RUN", "hydra.run.dir=.", *arguments[end:]]


def _set_environment(orders: Orders) -> None:
    for name in list(os.environ):  # the drill starts its own ranks, also in a job of SLURM's
        if name in ("RANK", "WORLD_SIZE") or name.startswith("SLURM_"):
            del os.environ[name]
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:  # compile once for all trials
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(orders.exp_dir).with_name("compiled"))
    if orders.steady:  # cuDNN would round to TF32, by an algorithm that depends on the batch
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def _configure(
    orders: Orders, to_config: Callable[..., RunConfig], composed: Any, *rest: Any
) -> RunConfig:
    """Inputs that are named through `${exp_dir}` stay the user's. All else moves with it."""
    scratch, users = Path(orders.exp_dir).parent, _real(composed.exp_dir)
    for key in ("restore_file", "finetune_from_model"):
        composed.checkpoint[key] = composed.checkpoint[key]
    composed.data.corpus_dir = composed.data.corpus_dir
    if _real(composed.data.prepared_dir).is_relative_to(users):
        composed.data.prepared_dir = str(scratch / "prepared")
    composed.exp_dir = orders.exp_dir
    cfg = to_config(composed, *rest)
    for key, value in (_BRIEF | _origin(cfg, scratch / "origin.json") | orders.settings).items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, cfg), name, value)
    if isinstance(caps := cfg.memory.limit_mb, list) and "distributed.nproc" in orders.settings:
        cfg.memory.limit_mb = [caps[rank % len(caps)] for rank in range(cfg.distributed.nproc)]
    if orders.steady:
        cfg.precision = "fp32"
    return cfg


def _origin(cfg: RunConfig, path: Path) -> dict[str, Any]:
    """Where the run begins and ends. It is settled once, as the run restored from may be live."""
    if not path.exists():
        origin: dict[str, Any] = {"train.max_steps": UPDATES}
        for key in ("restore_file", "finetune_from_model"):
            if given := getattr(cfg.checkpoint, key):
                with suppress(Refused):  # the trainer will refuse it too, or take a foreign file
                    checkpoint = open_model(given)
                    origin[f"checkpoint.{key}"] = str(checkpoint.folder)
                    origin["train.max_steps"] += checkpoint.step if key == "restore_file" else 0
        files.write_json(path, origin)
    return dict(files.read_json(path))


def _real(path: object) -> Path:
    return Path(str(path)).expanduser().resolve()


def _write_status(
    orders: Orders, write: Callable[..., None], exp_dir: Path, *args: Any, **kwargs: Any
) -> None:
    """The launcher notes a bad command line in whichever exp_dir that names."""
    write(Path(orders.exp_dir), *args, **kwargs)


def _spawn_ranks(
    orders: Orders, spawn: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    """A spawned rank imports the user's script afresh, so the probes travel with its task."""
    tempfile.tempdir = str(Path(orders.exp_dir).parent)  # a kill leaves the ranks' folder behind
    return spawn(partial(probes.as_rank, orders, function), *args, **kwargs)


if __name__ == "__main__":
    main()
