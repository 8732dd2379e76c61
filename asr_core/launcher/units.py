"""Keeping a preset's values from an optimizer or a schedule for which they mean something else.

A preset's settings are applied after those of `optim=` and `schedule=`. That suits choices which
are alike. But ScaledAdam's learning rate is about 50 times Adam's, and Eden warms up far sooner.
"""

from omegaconf import DictConfig, OmegaConf

from asr_core.config import flatten
from asr_core.launcher.inheritance import Command
from asr_core.optim.build import OptimConfig

_OWN_UNITS = {"optim": "scaled_adam", "schedule": "eden"}


def restore_own_defaults(composed: DictConfig, command: Command) -> None:
    """Undo in `composed` what a preset has set for another choice than that of `command`."""
    for group, special in _OWN_UNITS.items():
        if group not in command.groups:
            continue
        is_special = command.groups[group] == special
        was_special = _choice_of(command, command.groups.get("exp"), group) == special
        if is_special == was_special:
            continue
        values = {"optim.lr": OptimConfig.lr} if group == "optim" else {}
        if is_special:
            values = flatten(command.read(group, special), f"{group}.")
        for key in values.keys() - command.keys:
            OmegaConf.update(composed, key, values[key])


def _choice_of(command: Command, preset: str | None, group: str) -> str | None:
    """Return what the `preset`, or one that it builds on, chooses in `group`."""
    choice = None
    for entry in command.read("exp", preset).get("defaults", ()) if preset else ():
        if isinstance(entry, dict):
            choice = entry.get(f"override /{group}", choice)
        else:
            choice = _choice_of(command, entry, group) or choice
    return choice
