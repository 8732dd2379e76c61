"""The page of presets, from the YAML files in `conf/`."""

from pathlib import Path

from tools.manual.markdown import ROOT, escape, fence, join

_INTRODUCTION = """# Presets

A preset is a file of [keys](keys.md), which a command chooses with `+exp=NAME`, `optim=NAME` or
`schedule=NAME`. The list `defaults` names the presets that it builds on. You can
[add your own](../guides/recipes.md#your-own-presets)."""
_GROUPS = {"+exp": "Experiments", "optim": "Optimizers", "schedule": "Schedules"}


def render() -> str:
    """Return the page."""
    blocks = [_INTRODUCTION]
    for group, title in _GROUPS.items():
        blocks.append(f"## {title}")
        paths = sorted((ROOT / "conf" / group.removeprefix("+")).glob("*.yaml"))
        blocks += [_render_preset(group, path) for path in paths]
    return join(*blocks)


def _render_preset(group: str, path: Path) -> str:
    lines = path.read_text("utf-8").removeprefix("# @package _global_\n").splitlines()
    summary = " ".join(line.removeprefix("#") for line in lines if line.startswith("#"))
    settings = "\n".join(line for line in lines if not line.startswith("#"))
    return join(f"### `{group}={path.stem}`", escape(summary), fence("yaml", settings))
