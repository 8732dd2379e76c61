"""From Hydra's composed config to checked dataclasses."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core.config import RunConfig, flatten
from asr_core.errors import Refused
from asr_core.launcher.quoting import escaped
from asr_core.optim.build import OPTIMIZER_KEYS
from asr_core.optim.schedules import SCHEDULE_KEYS

C = TypeVar("C", bound=RunConfig)
ENDS = {"train.max_steps", "train.max_epochs"}
_untouched: Callable[[type], DictConfig] = lru_cache(1)(OmegaConf.structured)  # for reading only


def to_config(
    composed: DictConfig, schema: type[C], given: set[str], ends: Collection[str] = ()
) -> C:
    """`given` holds the keys that the command line has set, and `ends` any of an earlier one's."""
    whole, defaults = open_keys(schema), defaults_of(schema)
    for key in flatten(plain(composed, resolve=False), whole=whole).keys() - defaults.keys():
        raise unknown_key(key, schema)
    asked_ends = ENDS & {*given, *ends}
    if len(asked_ends) == 1:  # asking for one end must not leave the preset's other in force
        (asked,) = asked_ends
        (other,) = ENDS - asked_ends
        if OmegaConf.select(composed, asked) is not None:
            OmegaConf.update(composed, other, None)
    settings = plain(composed, resolve=True)
    typed = OmegaConf.structured(schema)
    for key, value in flatten(settings, whole=whole).items():
        if repr(value) == repr(defaults.get(key, ...)):  # each merge takes a millisecond
            continue
        is_nested = isinstance(value, list) and any(isinstance(x, list | dict) for x in value)
        if is_nested and key not in ("optim.groups", "text.replace"):
            raise Refused(f"{key}={value} is not allowed: it must be a flat list.")
        if isinstance(defaults.get(key), list) and isinstance(value, str | int | float):
            value = [value]  # data.train=a.csv stands for data.train=[a.csv]
        try:  # Hydra has composed plain values, so this is where they meet their types
            typed = OmegaConf.unsafe_merge(typed, _nested(key, literal(value)))
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            raise _bad_value(f"Bad value for {key}", error) from error
    cfg = cast(C, OmegaConf.to_object(typed))
    _refuse_unused("optim", cfg.optim.name, OPTIMIZER_KEYS, given)
    _refuse_unused("schedule", cfg.schedule.name, SCHEDULE_KEYS, given)
    cfg.data.corpus_dir = str(Path(cfg.data.corpus_dir).expanduser().absolute())
    cfg.data.prepared_dir = str(Path(cfg.data.prepared_dir).expanduser().absolute())
    cfg.exp_dir = str(Path(cfg.exp_dir).expanduser())
    return cfg


def _list_keys(schema: type[RunConfig]) -> frozenset[str]:
    return frozenset(defaults_of(schema))


# A rerun asks this once for each of the run's settings.
known_keys: Callable[[type], frozenset[str]] = lru_cache(1)(_list_keys)


def plain_defaults(schema: type[RunConfig]) -> dict[str, Any]:
    """Without the recipe's classes, which another process of a sweep could not import."""
    return plain(_untouched(schema), resolve=False)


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


def literal(value: Any) -> Any:
    """What is resolved already must not be taken for an interpolation again."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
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


def defaults_of(schema: type[RunConfig]) -> dict[str, Any]:
    return flatten(plain_defaults(schema), whole=open_keys(schema))


def plain(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, enum_to_str=True))
