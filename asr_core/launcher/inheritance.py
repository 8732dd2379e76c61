"""A run is what it was trained as: the settings that a later command takes from it."""

import copy
import glob
import json
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_core.checkpoint import upgrade
from asr_core.checkpoint.config import REQUESTS
from asr_core.checkpoint.format import CONFIG, Checkpoint
from asr_core.checkpoint.store import Store
from asr_core.config import Given, RunConfig, flatten
from asr_core.errors import Refused
from asr_core.launcher import naming, settings
from asr_core.launcher.settings import ENDS, C

# These describe the machine or the moment, so they come from each command.
_OF_EACH_COMMAND = (
    "recipe",
    "exp_dir",
    "device",
    "distributed",
    "memory",
    "data.num_workers",
    "train.max_minutes",
    "train.micro_batch_seconds",
    "decode.stop_after",
    "decode.name",
    *(f"checkpoint.{name}" for name in REQUESTS),
)
# With these values, a start takes the run's own or the one that suits its machine.
_LEFT_TO_THE_START = {"precision": "auto", "train.best_by": "auto", "train.accelerate": None}
_OF_THE_WEIGHTS = ("model", "features", "tokenizer", "text")
_FOLDERS = ("data.corpus_dir", "data.prepared_dir")
_MOST_SHOWN = 8  # entries of a list in the log
_ABSENT = object()


class Command(NamedTuple):
    """What a command line names."""

    keys: set[str]
    groups: dict[str, str]  # Hydra's config groups, such as `exp`, each with its choice
    folders: list[Path]  # where the groups' files are

    @classmethod
    def of(cls, hydra: HydraConf) -> "Command":
        keys = set(map(naming.key_of, hydra.overrides.task))
        groups = {name: choice for name, choice in hydra.runtime.choices.items() if name in keys}
        folders = [
            Path(each.path) for each in hydra.runtime.config_sources if each.schema == "file"
        ]
        return cls(keys - groups.keys(), groups, folders)

    @property
    def names(self) -> set[str]:
        return self.keys | self.groups.keys()


def for_training(composed: DictConfig, schema: type[C], command: Command) -> C:
    """The command's config, in which what only an earlier command gave has the run's value."""
    given = Given(sorted(key for key in command.keys if _is_the_runs(key)), command.groups)
    checkpoint = Store(_exp_dir(composed)).newest_with_whole_settings()
    if checkpoint is None:
        cfg = settings.to_config(composed, schema, command.names)
        cfg.given = given
        return cfg

    earlier = _earlier_commands(checkpoint)
    saved = _without_lost_folders(flatten(checkpoint.config, whole=()), earlier)
    runs_own = {key for key in saved if earlier and _is_under(key, earlier.keys)}
    explained = _explain_the_rest(composed, schema, saved, _unexplained(earlier, command, saved))
    named = command.keys | set(_set_by_new_choices(command, saved))
    if len(named & ENDS) == 1 and not _has_both_ends(saved, runs_own):
        named |= ENDS  # asking for one end lifts the other, unless the run was given both
    kept = {
        key: saved[key]
        for key in sorted(runs_own | explained | ({"data.corpus_dir"} & saved.keys()))
        if not _is_under(key, named) and _can_keep(key, composed, schema)
    }
    changes = list(_changes(composed, kept))
    _anchor_new_paths(composed, command, kept, earlier)
    _update(composed, kept)
    cfg = settings.to_config(composed, schema, command.names, ends=command.keys | kept.keys())

    # A run without a record was given, as far as can be told, all in which it is unusual.
    lasting = (runs_own if earlier else explained) & kept.keys()
    groups = (earlier.groups if earlier else {}) | command.groups
    cfg.given = Given(sorted({*given.keys, *lasting}), groups, changes)
    return cfg


def for_decoding(composed: DictConfig, schema: type[C], command: Command) -> C:
    """The config that the run in `exp_dir` was trained with, under this command's overrides."""
    exp_dir = _exp_dir(composed)
    try:
        config = upgrade.read_config(exp_dir / CONFIG)
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise Refused(
            f"There is no run in {exp_dir}: cannot read its config.yaml. Set exp_dir to the "
            "folder that train.py has written to."
        ) from error
    decode = composed.decode if "decode.checkpoint" in command.keys else config["decode"]
    best_by = composed.train.best_by if "train.best_by" in command.keys else None
    store = Store(exp_dir)
    if checkpoint := store.settings_for(str(decode.get("checkpoint", "last")), best_by):
        config |= {name: x for name, x in checkpoint.config.items() if name in _OF_THE_WEIGHTS}

    earlier = _earlier_commands(store.newest_with_whole_settings())
    saved = _without_lost_folders(flatten(config, whole=settings.open_keys(schema)), earlier)
    if unknown := sorted(saved.keys() - settings.known_keys(schema)):
        raise Refused(
            f"The run in {exp_dir} has settings that this recipe lacks ({', '.join(unknown)}). "
            f"Use the recipe that trained it, {config.get('recipe')}."
        )

    def is_inherited(key: str) -> bool:
        return _is_the_runs(key) and not _is_under(key, {*command.names, "precision"})

    kept = {key: value for key, value in saved.items() if is_inherited(key)}
    # A setting that is younger than the run has the default that keeps the old behaviour.
    for key, value in settings.defaults_of(schema).items():
        if is_inherited(key) and key not in {*kept, *_FOLDERS}:
            OmegaConf.update(composed, key, value, merge=False)
    _anchor_new_paths(composed, command, kept, earlier)
    _update(composed, kept)
    return settings.to_config(composed, schema, command.names)


def _exp_dir(composed: DictConfig) -> Path:
    return Path(str(composed.exp_dir)).expanduser()


def _is_under(key: str, names: Collection[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _is_the_runs(key: str) -> bool:
    return not _is_under(key, _OF_EACH_COMMAND)


def _has_both_ends(saved: dict[str, Any], runs_own: set[str]) -> bool:
    return all(key in runs_own and saved[key] is not None for key in ENDS)


def _earlier_commands(checkpoint: Checkpoint | None) -> Given | None:
    record = checkpoint.state["given"] if checkpoint else None
    return Given(**record) if record else None


def _without_lost_folders(saved: dict[str, Any], earlier: Given | None) -> dict[str, Any]:
    """A default folder that is gone gives way to this machine's, as the run may have moved."""
    defaults = set(_FOLDERS) - set(earlier.keys if earlier else ())
    return {key: x for key, x in saved.items() if key not in defaults or Path(x).is_dir()}


def _can_keep(key: str, composed: DictConfig, schema: type[RunConfig]) -> bool:
    if _LEFT_TO_THE_START.get(key, _ABSENT) == _value_in(composed, key):
        return False
    return _is_the_runs(key) and _is_under(key, settings.known_keys(schema))


def _unexplained(earlier: Given | None, command: Command, saved: dict[str, Any]) -> set[str]:
    """The run's settings that may come from something which this command does not repeat."""
    if earlier is None:
        return set(saved)
    left_out = earlier.groups.keys() - command.groups.keys()
    sections = {key.partition(".")[0] for key in saved}
    if left_out - sections:  # a preset such as +exp=tiny may set anything
        return set(saved)
    return {key for key in saved if _is_under(key, left_out)}


def _explain_the_rest(
    composed: DictConfig, schema: type[RunConfig], saved: dict[str, Any], keys: set[str]
) -> set[str]:
    """Those of `keys` that would have to be given to turn `composed` into the run's config."""
    raw = flatten(settings.plain(composed, resolve=False), whole=())
    differing = {
        key: saved[key]
        for key in sorted(keys)
        if raw.get(key, _ABSENT) != saved[key] and _can_keep(key, composed, schema)
    }
    # A list or an interpolation may follow from the others, as data.train does from data.subset.
    for key in [x for x in differing if isinstance(raw.get(x), list) or "${" in str(raw.get(x))]:
        others = {name: value for name, value in differing.items() if name != key}
        if _outcome(composed, schema, others).get(key, _ABSENT) == saved[key]:
            differing = others
    return set(differing)


def _outcome(
    composed: DictConfig, schema: type[RunConfig], values: dict[str, Any]
) -> dict[str, Any]:
    trial = copy.deepcopy(composed)
    _update(trial, values)
    try:
        return flatten(asdict(settings.to_config(trial, schema, set())), whole=())
    except (Refused, OmegaConfBaseException):
        return {}


def _set_by_new_choices(command: Command, saved: dict[str, Any]) -> Iterator[str]:
    """The settings in the file of a choice such as optim=adamw, unless the run has it already."""
    for group, choice in command.groups.items():
        paths = (folder / group / f"{choice}.yaml" for folder in command.folders)
        path = next(filter(Path.is_file, paths), None)
        values = flatten(yaml.safe_load(path.read_bytes()) or {}, f"{group}.") if path else {}
        if saved.get(f"{group}.name") != values.get(f"{group}.name"):
            yield from values


def _anchor_new_paths(
    composed: DictConfig, command: Command, kept: dict[str, Any], earlier: Given | None
) -> None:
    """Where a recipe reads paths from the current folder, this command's are read from its own."""
    runs_folder = kept.get("data.corpus_dir")
    if runs_folder is None or composed.data.corpus_dir != "." or Path(runs_folder) == Path.cwd():
        return

    has_own_folder = earlier is not None and "data.corpus_dir" in earlier.keys

    def anchored(entry: str) -> str:
        is_here = bool(glob.glob(entry)) or Path(entry).exists()
        is_the_runs = has_own_folder and Path(runs_folder, entry).exists()
        return str(Path(entry).absolute()) if is_here and not is_the_runs else entry

    for key in command.keys & {"data.train", "data.dev", "data.test"}:
        entries = OmegaConf.select(composed, key)
        if isinstance(entries, str):
            entries = [entries]
        if entries:
            _update(composed, {key: [anchored(str(entry)) for entry in entries]})


def _changes(composed: DictConfig, kept: dict[str, Any]) -> Iterator[str]:
    for key, value in kept.items():
        otherwise = _value_in(composed, key)
        if key in _FOLDERS:
            otherwise = str(Path(str(otherwise)).expanduser().absolute())
        if otherwise != value:
            yield f"{key}={_shown(value)}"


def _shown(value: Any) -> str:
    """As a command line would give it."""
    if isinstance(value, list):
        more = ["..."] if value[_MOST_SHOWN:] else []
        return f"[{','.join([*map(_shown, value[:_MOST_SHOWN]), *more])}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value_in(composed: DictConfig, key: str) -> Any:
    return OmegaConf.select(composed, key, throw_on_resolution_failure=False)


def _update(composed: DictConfig, values: dict[str, Any]) -> None:
    for key, value in values.items():
        OmegaConf.update(composed, key, settings.literal(value), merge=False, force_add=True)
