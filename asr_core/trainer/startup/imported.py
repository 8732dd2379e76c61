"""Going on with a run that another toolkit has begun."""

from dataclasses import asdict
from typing import Any

from asr_core.checkpoint.format import ImportedCheckpoint
from asr_core.config import RunConfig, flatten
from asr_core.errors import Refused
from asr_core.optim.optimization import Optimization


def check_settings(cfg: RunConfig, file: ImportedCheckpoint, *, keeps_step: bool) -> None:
    file.require_features(cfg.features.kind)
    if keeps_step and (last := cfg.train.max_steps) is not None and last < file.step:
        raise Refused(
            f"{file} is at step {file.step}, which is past train.max_steps={last}. Raise that; or "
            "count from 0, with checkpoint.finetune_from_model in place of checkpoint.restore_file."
        )


def compare_options(
    cfg: RunConfig, file: ImportedCheckpoint, optimization: Optimization
) -> dict[str, Any]:
    """The event that shows our settings, which hold, beside the file's."""
    schedule = optimization.schedule
    if not (rate := schedule.next_rate) and schedule.steps not in (0, cfg.train.max_steps):
        raise Refused(
            f"At step {file.step + 1}, where {file} goes on, the schedule's rate is 0. Raise "
            "schedule.decay_steps, or set checkpoint.reset_lr_scheduler=true to warm up again."
        )
    ours = flatten(asdict(cfg))
    pairs = {key: (ours[key], theirs) for key, theirs in file.options.items() if key in ours}
    if file.last_rate is not None:
        pairs["the rate now"] = f"{rate * optimization.logged_scale:.3g}", f"{file.last_rate:.3g}"
    lines = [
        f"\n  {key}: {now} ({file.toolkit}: {then})" for key, (now, then) in sorted(pairs.items())
    ]
    message = "The architecture is the file's, and the settings are ours:" + "".join(lines)
    return {"event": "config_changed", "message": message}
