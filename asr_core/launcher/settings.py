"""From Hydra's composed config to checked dataclasses."""

import difflib
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core.config import RunConfig, flatten
from asr_core.errors import Refused
from asr_core.launcher.quoting import escaped
from asr_core.optim.build import OPTIMIZER_KEYS
from asr_core.optim.schedules import SCHEDULE_KEYS
from asr_core.stored import upgrade

C = TypeVar("C", bound=RunConfig)
_ENDS = {"train.max_steps", "train.max_epochs"}
# These describe the machine or the moment, so a later stage does not take them from the run.
_NOT_INHERITED: tuple[str, ...] = ("exp_dir", "device", "precision", "distributed", "memory")
_NOT_INHERITED += ("decode.stop_after", "decode.name")
_untouched: Callable[[type], DictConfig] = lru_cache(1)(OmegaConf.structured)  # for reading only


def to_config(composed: DictConfig, schema: type[C], given: set[str]) -> C:
    """`given` holds the keys that the command line has set."""
    whole, defaults = open_keys(schema), _defaults(schema)
    for key in flatten(_plain(composed, resolve=False), whole=whole).keys() - defaults.keys():
        raise unknown_key(key, schema)
    if len(given & _ENDS) == 1:  # asking for one end must not leave the preset's other in force
        (asked,), (other,) = given & _ENDS, _ENDS - given
        if OmegaConf.select(composed, asked) is not None:
            OmegaConf.update(composed, other, None)
    settings = _plain(composed, resolve=True)
    typed = OmegaConf.structured(schema)
    for key, value in flatten(settings, whole=whole).items():
        if repr(value) == repr(defaults.get(key, ...)):  # each merge takes a millisecond
            continue
        is_nested = isinstance(value, list) and any(isinstance(x, list | dict) for x in value)
        if is_nested and key != "optim.groups":
            raise Refused(f"{key}={value} is not allowed: it must be a flat list.")
        try:  # Hydra has composed plain values, so this is where they meet their types
            typed = OmegaConf.unsafe_merge(typed, _nested(key, _literal(value)))
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            raise _bad_value(f"Bad value for {key}", error) from error
    cfg = cast(C, OmegaConf.to_object(typed))
    _refuse_unused("optim", cfg.optim.name, OPTIMIZER_KEYS, given)
    _refuse_unused("schedule", cfg.schedule.name, SCHEDULE_KEYS, given)
    cfg.data.corpus_dir = str(Path(cfg.data.corpus_dir).expanduser().absolute())
    cfg.data.prepared_dir = str(Path(cfg.data.prepared_dir).expanduser().absolute())
    cfg.exp_dir = str(Path(cfg.exp_dir).expanduser())
    return cfg


def inherit_run(composed: DictConfig, schema: type[C], given: set[str]) -> DictConfig:
    """The config that the run in `exp_dir` was trained with, under this command's overrides."""
    path = Path(composed.exp_dir).expanduser() / "config.yaml"
    try:
        saved = upgrade.read_config(path)
        inherited = flatten(saved, whole=open_keys(schema))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise Refused(
            f"There is no run in {path.parent}: cannot read its config.yaml. Set exp_dir to the "
            "folder that train.py has written to."
        ) from error
    if unknown := sorted(inherited.keys() - known_keys(schema)):
        raise Refused(
            f"{path} has settings that this recipe lacks ({', '.join(unknown)}). Use the recipe "
            f"that trained it, {saved.get('recipe')}."
        )
    # A setting that is younger than the run has the default that keeps the old behaviour.
    for key, value in (_defaults(schema) | inherited).items():
        if not any(key == name or key.startswith(f"{name}.") for name in (*given, *_NOT_INHERITED)):
            value = _literal(value) if key in inherited else value
            OmegaConf.update(composed, key, value, merge=False)
    return composed


def known_keys(schema: type[RunConfig]) -> set[str]:
    return set(_defaults(schema))


def plain_defaults(schema: type[RunConfig]) -> dict[str, Any]:
    """Without the recipe's classes, which another process of a sweep could not import."""
    return _plain(_untouched(schema), resolve=False)


def open_keys(schema: type[RunConfig]) -> set[str]:
    """The settings that are dicts, with keys of any name."""

    def below(section: DictConfig, prefix: str) -> Iterator[str]:
        for name, node in section.items_ex(resolve=False):
            if isinstance(node, DictConfig):
                is_open = OmegaConf.get_type(node) is dict
                yield from [f"{prefix}{name!s}"] if is_open else below(node, f"{prefix}{name!s}.")

    return set(below(_untouched(schema), ""))


def unknown_key(key: str, schema: type[RunConfig]) -> Refused:
    close = difflib.get_close_matches(key, known_keys(schema), n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}? " if close else ""
    return Refused(f"There is no setting {key}. {hint}`--cfg job` lists them all.")


def explain(error: Exception, schema: type[RunConfig]) -> Refused:
    """Hydra's or OmegaConf's complaint, without its advice to add unknown keys with `+`."""
    text, cause = str(error).strip(), error.__cause__ or error
    if match := re.match(r"Could not override '(.+?)'\.", text):
        if match[1] == "exp":
            return Refused("An experiment is chosen with a plus sign, as in +exp=tiny.")
        return unknown_key(match[1], schema)
    if isinstance(cause, OmegaConfBaseException):
        key = getattr(cause, "full_key", None)
        if key and re.match("Key .* not in", str(cause)):
            return unknown_key(str(key), schema)
        subject = text.partition("\n")[0] if cause is not error else f"Bad value for {key}"
        return _bad_value(subject, cause)
    return Refused(text.partition("Config search path:")[0].strip())


def _literal(value: Any) -> Any:
    """What is resolved already must not be taken for an interpolation again."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return escaped(value) if isinstance(value, str) else value


def _nested(key: str, value: object) -> dict[str, object]:
    section, _, rest = key.partition(".")
    return {section: _nested(rest, value) if rest else value}


def _bad_value(subject: str, error: BaseException) -> Refused:
    reason = str(error).partition("\n")[0].rstrip(".")
    return Refused(f"{subject}: {reason}. `--cfg job` shows each setting's form.")


def _refuse_unused(group: str, name: str, keys: dict[str, Any], given: set[str]) -> None:
    for key in {key for each in keys.values() for key in each} - set(keys[name]):
        if any(f"{each}.".startswith(f"{group}.{key}.") for each in given):
            users = " or ".join(f"{group}={each}" for each in keys if key in keys[each])
            raise Refused(
                f"{group}.{key} has no effect with {group}={name}. Drop it, or choose {users}."
            )


def _defaults(schema: type[RunConfig]) -> dict[str, Any]:
    return flatten(plain_defaults(schema), whole=open_keys(schema))


def _plain(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, enum_to_str=True))
