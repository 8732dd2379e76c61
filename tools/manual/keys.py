"""The page of configuration keys, from the dataclasses' docstrings and the recipes' defaults."""

import dataclasses
import io
import multiprocessing
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cache
from typing import Any, NamedTuple

import griffe
import yaml

from asr_core.config import flatten
from asr_core.optim.build import OPTIMIZER_KEYS
from asr_core.optim.schedules import SCHEDULE_KEYS
from tools.manual.markdown import ROOT, escape, join

_INTRODUCTION = """# Configuration keys

Give a key on the command line, as in `optim.lr=1e-3` or `'data.speeds=[1.0]'`.
[Recipes and settings](../guides/recipes.md) explains where a value comes from. The defaults below
hold without a [preset](presets.md), and `train.py --cfg job` prints those of any command."""
_PRETRAINING = """## Keys of pretrain.py

[Pretraining](../guides/pretraining.md) has these keys in place of the `model` and `loss` above.
Its defaults for the other keys are those of
[`+exp=wav2vec2_pretrain`](presets.md#expwav2vec2_pretrain)."""
_KEYS_BY_CHOICE = {"optim": OPTIMIZER_KEYS, "schedule": SCHEDULE_KEYS}


class Key(NamedTuple):
    """A key as one script has it. `unit` is None unless its value is a number."""

    name: str
    meaning: str
    unit: str | None
    default: str


@cache
def read_keys(script: str) -> dict[str, dict[str, Key]]:
    """Return the keys of each recipe's `script`, by recipe and by name.

    Each recipe is read in a process of its own, since their modules have the same names.
    """
    paths = sorted(ROOT.glob(f"recipes/*/{script}"))
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return {path.parent.name: pool.apply(_read_script, [str(path)]) for path in paths}


def _read_script(path: str) -> dict[str, Key]:
    sys.path.insert(0, path.rpartition("/")[0])
    sys.argv = [path, "--cfg", "job"]
    with redirect_stdout(io.StringIO()) as output:
        scope = runpy.run_path(path, run_name="__main__")
    defaults = flatten(yaml.safe_load(output.getvalue()))
    return {key.name: key for key in describe_fields(scope["Config"], defaults)}


def describe_fields(schema: Any, defaults: dict[str, Any], prefix: str = "") -> Iterator[Key]:
    """Yield the keys of the dataclass `schema`, and raise ValueError at an undescribed one.

    A docstring describes a field under `Attributes:`, as `name (unit): Meaning.`
    """
    described: dict[str, griffe.DocstringAttribute] = {}
    for base in reversed(schema.__mro__):
        for section in griffe.Docstring(base.__doc__ or "").parse("google", warnings=False):
            if isinstance(section, griffe.DocstringSectionAttributes):
                described |= {attribute.name: attribute for attribute in section.value}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from describe_fields(field.type, defaults, f"{name}.")
            continue
        attribute = described.get(field.name)
        if attribute is None:
            raise ValueError(f"Describe {name} under `Attributes:` in {schema.__name__}.")
        unit = str(attribute.annotation) if attribute.annotation else None
        if not unit and re.search(r"\b(int|float)\b", str(field.type)):
            raise ValueError(f"Give the unit of {name}, as in `{field.name} (seconds): ...`.")
        yield Key(name, attribute.description, unit, _format_value(defaults[name]))


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = yaml.safe_dump([value], default_flow_style=True, width=1000).strip()
    return text[1:-1].strip("'")


def render() -> str:
    """Return the page."""
    training = _merge(read_keys("train.py"))
    blocks = [_INTRODUCTION]
    for section in dict.fromkeys(map(_section, training)):
        names = [name for name in training if _section(name) == section]
        blocks.append(f"## {section or 'The run'}")
        blocks += [_render_key(training[name], len(read_keys("train.py"))) for name in names]
    blocks.append(_PRETRAINING)
    for name, by_recipe in _merge(read_keys("pretrain.py")).items():
        if name not in training or _section(name) in ("model", "loss"):
            blocks.append(_render_key(by_recipe, len(read_keys("pretrain.py"))))
    return join(*blocks)


def _merge(recipes: dict[str, dict[str, Key]]) -> dict[str, dict[str, Key]]:
    merged: dict[str, dict[str, Key]] = {}
    for recipe, keys in recipes.items():
        for name, key in keys.items():
            merged.setdefault(name, {})[recipe] = key
    return merged


def _section(name: str) -> str:
    return name.rpartition(".")[0]


def _render_key(by_recipe: dict[str, Key], num_recipes: int) -> str:
    key = next(iter(by_recipe.values()))
    facts = [f"Unit: {key.unit}."] if key.unit else []
    recipes_by_default: dict[str, list[str]] = {}
    for recipe, each in by_recipe.items():
        recipes_by_default.setdefault(each.default, []).append(recipe)
    if len(recipes_by_default) == 1:
        facts.append(f"Default: `{key.default}`.")
    else:
        defaults = (f"`{x}` in {' and '.join(names)}" for x, names in recipes_by_default.items())
        facts.append(f"Default: {'; '.join(defaults)}.")
    if len(by_recipe) < num_recipes:
        facts.append(f"Recipes: {', '.join(by_recipe)}.")
    section, _, field = key.name.partition(".")
    choices = _KEYS_BY_CHOICE.get(section, {})
    users = [f"`{section}={choice}`" for choice, fields in choices.items() if field in fields]
    if users:
        facts.append(f"Used by: {', '.join(users)}.")
    return join(f"### `{key.name}`", escape(key.meaning), " ".join(facts))
