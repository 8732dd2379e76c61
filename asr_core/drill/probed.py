"""The entry point of a job: `python -m asr_core.drill.probed OPTIONS SCRIPT [overrides]`.

This runs the user's script under the probes, as a short run in the drill's folder. The settings are
changed only after they have been composed and checked. So the user's own are refused as in a real
run, and the drill need not know any key of the recipe.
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
from asr_core.drill.options import SAVE_EVERY, UPDATES, VALIDATE_EVERY, ProbeOptions
from asr_core.drill.patching import around
from asr_core.errors import Refused
from asr_core.launcher import settings, task
from asr_core.models.loading import open_model
from asr_core.records import status
from asr_core.storage import files
from asr_core.system import processes

_SHORT_RUN: dict[str, object] = {
    "train.max_epochs": None,
    "train.max_minutes": None,
    "train.patience": None,
    "train.trackers": [],
    "train.validate_every_steps": VALIDATE_EVERY,
    "train.validate_every_epochs": None,
    "train.log_utterances": True,
    "checkpoint.every_steps": SAVE_EVERY,
    "checkpoint.every_minutes": None,
    "checkpoint.keep_last": 3,
    "checkpoint.keep_best": 0,
    "checkpoint.background": False,  # This makes it certain which checkpoint a kill leaves.
    "distributed.max_restarts": 0,  # A recipe that crashes a rank must not pass.
}


def main() -> None:
    """Install the probes, and run the script as `__main__`."""
    options = ProbeOptions.from_json(sys.argv[1])
    script = Path(sys.argv[2])
    processes.die_with_parent(options.parent)
    _set_environment(options)
    around(settings, "to_config", partial(_configure, options))
    around(status, "write_status_if_free", partial(_write_status, options))
    around(task, "spawn_ranks", partial(_spawn_ranks, options))
    probes.install(options)
    # Leave the arguments and the module path as `python SCRIPT` would.
    sys.argv = [str(script), *_force_single_run(sys.argv[3:])]
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")


def _force_single_run(arguments: list[str]) -> list[str]:
    """Rule out a sweep and Hydra's own output folder, which might write to the user's exp_dir.

    Hydra takes the last value of a key, and accepts no flag between two overrides. So these go
    directly after the user's last override.
    """
    end = len(arguments)
    for number, argument in enumerate(arguments, 1):
        if "=" in argument and not argument.startswith("-"):
            end = number
    return [*arguments[:end], "hydra.mode=RUN", "hydra.run.dir=.", *arguments[end:]]


def _set_environment(options: ProbeOptions) -> None:
    for name in list(os.environ):  # The drill starts its own ranks, even inside a SLURM job.
        if name in ("RANK", "WORLD_SIZE") or name.startswith("SLURM_"):
            del os.environ[name]
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:  # All trials share one compilation.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(options.exp_dir).with_name("compiled"))
    if options.deterministic:  # cuDNN's rounding to TF32 depends on the batch.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def _configure(
    options: ProbeOptions, to_config: Callable[..., RunConfig], composed: Any, *rest: Any
) -> RunConfig:
    """Build the config of a short run in the drill's folder.

    Inputs that are named through `${exp_dir}` stay the user's. All else moves with `exp_dir`.
    """
    scratch = Path(options.exp_dir).parent
    user_exp_dir = _resolve(composed.exp_dir)
    # Assigning a value to itself resolves its interpolations, before exp_dir changes.
    for key in ("restore_file", "finetune_from_model"):
        composed.checkpoint[key] = composed.checkpoint[key]
    composed.data.corpus_dir = composed.data.corpus_dir
    if _resolve(composed.data.prepared_dir).is_relative_to(user_exp_dir):
        composed.data.prepared_dir = str(scratch / "prepared")
    composed.exp_dir = options.exp_dir
    cfg = to_config(composed, *rest)
    for key, value in (
        _SHORT_RUN | _resolve_origin(cfg, scratch / "origin.json") | options.settings
    ).items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, cfg), name, value)
    caps = cfg.memory.limit_mb
    if isinstance(caps, list) and "distributed.nproc" in options.settings:
        cfg.memory.limit_mb = [caps[rank % len(caps)] for rank in range(cfg.distributed.nproc)]
    if options.deterministic:
        cfg.precision = "fp32"
    return cfg


def _resolve_origin(cfg: RunConfig, path: Path) -> dict[str, Any]:
    """Return the settings for the run's starting checkpoint and its last step.

    They are stored in `path` for all trials, since the run to restore from may still be training.
    """
    if not path.exists():
        origin: dict[str, Any] = {"train.max_steps": UPDATES}
        for key in ("restore_file", "finetune_from_model"):
            source = getattr(cfg.checkpoint, key)
            if not source:
                continue
            with suppress(Refused):  # The trainer will refuse it too, or import it as foreign.
                checkpoint = open_model(source)
                origin[f"checkpoint.{key}"] = str(checkpoint.folder)
                if key == "restore_file":
                    origin["train.max_steps"] += checkpoint.step
        files.write_json(path, origin)
    return dict(files.read_json(path))


def _resolve(path: object) -> Path:
    return Path(str(path)).expanduser().resolve()


def _write_status(
    options: ProbeOptions, write: Callable[..., bool], exp_dir: Path, *args: Any, **kwargs: Any
) -> bool:
    """Redirect the status of a bad command line, which would go to the exp_dir that it names."""
    return write(Path(options.exp_dir), *args, **kwargs)


def _spawn_ranks(
    options: ProbeOptions, spawn: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    """Send the probes along with each rank's task, since a spawned rank imports all afresh."""
    # A kill leaves the ranks' temporary folder behind, so it goes into the scratch folder.
    tempfile.tempdir = str(Path(options.exp_dir).parent)
    return spawn(partial(probes.run_rank, options, function), *args, **kwargs)


if __name__ == "__main__":
    main()
