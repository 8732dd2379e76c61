"""The checkpoint, or the average of several, that decoding takes."""

import logging
from dataclasses import asdict
from pathlib import Path

from asr_core.checkpoint import average
from asr_core.checkpoint.format import Checkpoint
from asr_core.checkpoint.store import open_checkpoint, warn_of_damage
from asr_core.checkpoint.tensors import format_names
from asr_core.config import RunConfig, differences
from asr_core.errors import Refused
from asr_core.storage import files

log = logging.getLogger(__name__)


def choose_checkpoint(cfg: RunConfig) -> Checkpoint:
    """Return the checkpoint that `cfg` asks to decode, after averaging if it asks for that."""
    choice = cfg.decode.checkpoint
    count = cfg.decode.average
    exp_dir = Path(cfg.exp_dir)
    if choice in ("last", "best"):
        chosen, damaged = average.select(exp_dir, choice, count, cfg.train.best_by)
    else:
        checkpoint, damaged = open_checkpoint(Path(choice), "decode.checkpoint")
        chosen = [checkpoint]
        count = 1
    warn_of_damage(damaged)
    changes = differences(chosen[-1].config, {"features": asdict(cfg.features)})
    if changes and not cfg.checkpoint.accept_model_change:
        raise Refused(
            f"{chosen[-1]} was trained on other features ({format_names(changes)}). Leave these "
            "settings out, or set checkpoint.accept_model_change=true to decode with them all the "
            "same."
        )
    if len(chosen) < count:
        key = f"keep_{choice}"
        if getattr(cfg.checkpoint, key) > chosen[-1].config["checkpoint"][key]:
            raise average.too_few_error(exp_dir, choice, count, len(chosen))
        log.warning(f"The run has saved too few to average {count}. Taking {len(chosen)}.")
    if len(chosen) == 1:
        return chosen[0]
    return _get_or_write_average(chosen, exp_dir / "averages" / f"{choice}-{count}")


def _get_or_write_average(chosen: list[Checkpoint], folder: Path) -> Checkpoint:
    files.make_folder(folder.parent, "exp_dir")
    with files.lock_beside(folder):
        problem = average.why_not_writable(folder, chosen)
        if problem:
            moved = folder.rename(files.free_name(folder))
            log.warning(f"{folder} is now {moved}, since {problem}.")
        existing = Checkpoint(folder)
        inputs = average.describe_inputs(chosen)
        if not files.is_in_use(folder) or existing.state["averaged"] != inputs:
            log.info(f"Averaging steps {', '.join(str(each.step) for each in chosen)} in {folder}")
            return average.write_average(chosen, folder)
    return existing
