"""From Hydra's composed config to checked dataclasses."""

import copy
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
from asr_core.launcher.quoting import escape_interpolations
from asr_core.optim.build import OPTIMIZER_KEYS
from asr_core.optim.schedules import SCHEDULE_KEYS

C = TypeVar("C", bound=RunConfig)
END_KEYS = {"train.max_steps", "train.max_epochs"}
# The result is shared, so it must only be read.
_structured_schema: Callable[[type], DictConfig] = lru_cache(1)(OmegaConf.structured)
# With this a preset can suit two uses, as in `lr: ${asr.if:${model.lora_rank},1e-3,1e-5}`.
OmegaConf.register_new_resolver("asr.if", lambda test, yes, no: yes if test else no, replace=True)


def to_config(
    composed: DictConfig, schema: type[C], given: set[str], ends: Collection[str] = ()
) -> C:
    """Return a composed config as its dataclass, or refuse an unknown key or a bad value.

    Args:
        composed: The config as Hydra has composed it. One of its `END_KEYS` may be unset here.
        schema: The dataclass.
        given: The keys that the command line has set.
        ends: Further keys that count as requested ends of the run, such as an earlier command's.
    """
    defaults = flat_defaults(schema)
    dicts = dict_keys(schema)
    unknown = flatten(to_dict(composed, resolve=False), whole=dicts).keys() - defaults.keys()
    if unknown:
        raise _unknown_key(unknown.pop(), schema)
    _lift_other_end(composed, END_KEYS & {*given, *ends})
    values = flatten(to_dict(composed, resolve=True), whole=dicts)
    typed = copy.deepcopy(_structured_schema(schema))
    for key, value in values.items():
        if repr(value) == repr(defaults.get(key, ...)):  # Most are, and merging is slow.
            continue
        is_nested = isinstance(value, list) and any(isinstance(x, list | dict) for x in value)
        if is_nested and key not in ("optim.groups", "text.replace"):
            raise Refused(f"{key}={value} is not allowed: it must be a flat list.")
        if isinstance(defaults.get(key), list) and isinstance(value, str | int | float):
            value = [value]  # data.train=a.csv stands for data.train=[a.csv].
        # Hydra has composed plain values, so this is where their types are checked.
        try:
            section, _, name = key.rpartition(".")
            OmegaConf.select(typed, section).merge_with({name: escape_values(value)})
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            raise _bad_value(f"Bad value for {key}", error) from error
    cfg = cast(C, OmegaConf.to_object(typed))
    _refuse_unused("optim", cfg.optim.name, OPTIMIZER_KEYS, given)
    _refuse_unused("schedule", cfg.schedule.name, SCHEDULE_KEYS, given)
    data = cfg.data
    data.corpus_dir = _make_absolute(data.corpus_dir)
    data.prepared_dir = _make_absolute(data.prepared_dir)
    data.noise_dir = _make_absolute(data.noise_dir) if data.noise_dir else None
    data.rir_dir = _make_absolute(data.rir_dir) if data.rir_dir else None
    cfg.exp_dir = str(Path(cfg.exp_dir).expanduser())
    return cfg


def _make_absolute(folder: str) -> str:
    return str(Path(folder).expanduser().absolute())


def _lift_other_end(composed: DictConfig, requested: set[str]) -> None:
    """Unset a preset's limit on steps if only one on epochs is requested, and the reverse."""
    if len(requested) == 1:
        (key,) = requested
        (other,) = END_KEYS - requested
        if OmegaConf.select(composed, key) is not None:
            OmegaConf.update(composed, other, None)


def _find_keys(schema: type[RunConfig]) -> frozenset[str]:
    return frozenset(flat_defaults(schema))


# The dotted keys of a schema are cached, since a rerun asks once for each of the run's settings.
known_keys: Callable[[type], frozenset[str]] = lru_cache(1)(_find_keys)


def plain_defaults(schema: type[RunConfig]) -> dict[str, Any]:
    """Return the defaults of `schema` as nested dicts.

    They must not refer to the recipe's classes, which another process of a sweep could not import.
    """
    return to_dict(_structured_schema(schema), resolve=False)


def dict_keys(schema: type[RunConfig]) -> set[str]:
    """Return the settings of `schema` that are dicts, whose entries may have any name."""

    def walk(section: DictConfig, prefix: str) -> Iterator[str]:
        for name, node in section.items_ex(resolve=False):
            if not isinstance(node, DictConfig):
                continue
            if OmegaConf.get_type(node) is dict:
                yield f"{prefix}{name!s}"
            else:
                yield from walk(node, f"{prefix}{name!s}.")

    return set(walk(_structured_schema(schema), ""))


def _unknown_key(key: str, schema: type[RunConfig]) -> Refused:
    close = difflib.get_close_matches(key, known_keys(schema), n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}? " if close else ""
    return Refused(f"There is no setting {key}. {hint}`--cfg job` lists them all.")


def explain_error(error: Exception, schema: type[RunConfig]) -> Refused:
    """Return Hydra's or OmegaConf's `error` as a refusal, which may suggest a key of `schema`.

    Hydra's advice to add an unknown key with `+` is left out.
    """
    text = str(error).strip()
    cause = error.__cause__ or error
    if match := re.match(r"Could not override '(.+?)'\.", text):
        if match[1] == "exp":
            return Refused("An experiment is chosen with a plus sign, as in +exp=tiny.")
        return _unknown_key(match[1], schema)
    if isinstance(cause, OmegaConfBaseException):
        key = getattr(cause, "full_key", None)
        if key and re.match("Key .* not in", str(cause)):
            return _unknown_key(str(key), schema)
        subject = text.partition("\n")[0] if cause is not error else f"Bad value for {key}"
        return _bad_value(subject, cause)
    return Refused(text.partition("Config search path:")[0].strip())


def escape_values(value: Any) -> Any:
    """Escape the strings in a resolved `value`, so that none is taken for an interpolation."""
    if isinstance(value, dict):
        return {key: escape_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_values(item) for item in value]
    return escape_interpolations(value) if isinstance(value, str) else value


def _bad_value(subject: str, error: BaseException) -> Refused:
    reason = str(error).partition("\n")[0].rstrip(".")
    return Refused(f"{subject}: {reason}. `--cfg job` shows each setting's form.")


def _refuse_unused(
    group: str, choice: str, keys_by_choice: dict[str, Any], given: set[str]
) -> None:
    """Refuse a given key of `group` that only other choices use, as optim.l2 with optim=adam."""
    all_keys = {key for keys in keys_by_choice.values() for key in keys}
    for key in all_keys - set(keys_by_choice[choice]):
        if any(f"{name}.".startswith(f"{group}.{key}.") for name in given):
            users = [f"{group}={other}" for other, keys in keys_by_choice.items() if key in keys]
            raise Refused(
                f"{group}.{key} has no effect with {group}={choice}. Drop it, or choose "
                f"{' or '.join(users)}."
            )


def flat_defaults(schema: type[RunConfig]) -> dict[str, Any]:
    """Return the defaults of `schema` by dotted key."""
    return flatten(plain_defaults(schema), whole=dict_keys(schema))


def to_dict(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    """Return `config` as nested dicts, with its interpolations replaced if `resolve` is set."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, enum_to_str=True))
