"""The settings that a later command inherits from the run that it resumes or decodes."""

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
from asr_core.config import MACHINE_KEYS, Given, RunConfig, flatten
from asr_core.errors import Refused
from asr_core.launcher import naming, settings
from asr_core.launcher.settings import END_KEYS, C

# These describe the machine or the moment, so they come from each command.
_PER_COMMAND_KEYS = (
    "recipe",
    *MACHINE_KEYS,
    "decode.stop_after",
    "decode.name",
    *(f"checkpoint.{name}" for name in REQUESTS),
)
# With these values, a start takes the run's own or the one that suits its machine.
_AUTOMATIC_VALUES = {"precision": "auto", "train.best_by": "auto", "train.accelerate": None}
_MODEL_SECTIONS = ("model", "features", "tokenizer", "text")
_FOLDER_KEYS = ("data.corpus_dir", "data.prepared_dir")
_MAX_SHOWN_ITEMS = 8  # entries of a list in the log
_ABSENT = object()


class Command(NamedTuple):
    """The settings and the config groups that a command line names."""

    keys: set[str]
    groups: dict[str, str]  # Hydra's config groups, such as `exp`, each with its choice
    folders: list[Path]  # where the groups' files are

    @classmethod
    def from_hydra(cls, hydra: HydraConf) -> "Command":
        """Read the command from `hydra`, the record that Hydra keeps of the current job."""
        keys = {naming.override_key(override) for override in hydra.overrides.task}
        groups = {name: choice for name, choice in hydra.runtime.choices.items() if name in keys}
        sources = hydra.runtime.config_sources
        folders = [Path(source.path) for source in sources if source.schema == "file"]
        return cls(keys - groups.keys(), groups, folders)

    @property
    def names(self) -> set[str]:
        """The keys and the groups together."""
        return self.keys | self.groups.keys()

    def read(self, group: str, choice: str) -> dict[str, Any]:
        """Return the file of that `choice` in `group`, which is empty if there is none."""
        paths = (folder / group / f"{choice}.yaml" for folder in self.folders)
        path = next((path for path in paths if path.is_file()), None)
        return (yaml.safe_load(path.read_bytes()) or {}) if path else {}


def for_training(composed: DictConfig, schema: type[C], command: Command) -> C:
    """Return the `composed` config as a `schema`, with what it inherits from the run.

    A setting that an earlier command gave, and that `command` leaves out, keeps the run's value.
    The config's `given` records all such keys for the next start.
    """
    given = Given(sorted(key for key in command.keys if _belongs_to_run(key)), command.groups)
    checkpoint = Store(_exp_dir(composed)).newest_with_intact_settings()
    if checkpoint is None:
        cfg = settings.to_config(composed, schema, command.names)
        cfg.given = given
        return cfg

    earlier = _read_given(checkpoint)
    saved = _without_lost_folders(flatten(checkpoint.config, whole=()), earlier)
    given_earlier = {key for key in saved if earlier and _is_under(key, earlier.keys)}
    candidates = _keys_from_omitted_groups(earlier, command, saved)
    inferred = _infer_given_keys(composed, schema, saved, candidates)
    named = command.keys | set(_keys_from_new_choices(command, saved))
    # Asking for one end of the run lifts the other, unless the run was given both.
    if len(named & END_KEYS) == 1 and not _has_both_ends(saved, given_earlier):
        named |= END_KEYS
    inherited = {
        key: saved[key]
        for key in sorted(given_earlier | inferred | ({"data.corpus_dir"} & saved.keys()))
        if not _is_under(key, named) and _can_inherit(key, composed, schema)
    }
    changes = list(_describe_changes(composed, inherited))
    _anchor_new_paths(composed, command, inherited, earlier)
    _update(composed, inherited)
    ends = command.keys | inherited.keys()
    cfg = settings.to_config(composed, schema, command.names, ends=ends)

    # For a run without a record of its commands, each setting that differs counts as given.
    still_given = (given_earlier if earlier else inferred) & inherited.keys()
    groups = (earlier.groups if earlier else {}) | command.groups
    cfg.given = Given(sorted({*given.keys, *still_given}), groups, changes)
    return cfg


def for_decoding(composed: DictConfig, schema: type[C], command: Command) -> C:
    """Return the config that the run was trained with, as a `schema`.

    `composed` names the run, and has the values of the keys that `command` overrides. The settings
    of the model come from the checkpoint that is to be decoded.
    """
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
    checkpoint = store.settings_for(str(decode.get("checkpoint", "last")), best_by)
    if checkpoint:
        for name, section in checkpoint.config.items():
            if name in _MODEL_SECTIONS:
                config[name] = section

    earlier = _read_given(store.newest_with_intact_settings())
    saved = _without_lost_folders(flatten(config, whole=settings.dict_keys(schema)), earlier)
    unknown = sorted(saved.keys() - settings.known_keys(schema))
    if unknown:
        raise Refused(
            f"The run in {exp_dir} has settings that this recipe lacks ({', '.join(unknown)}). "
            f"Use the recipe that trained it, {config.get('recipe')}."
        )

    def is_inherited(key: str) -> bool:
        return _belongs_to_run(key) and not _is_under(key, {*command.names, "precision"})

    inherited = {key: value for key, value in saved.items() if is_inherited(key)}
    # A setting that is younger than the run has the default that keeps the old behaviour.
    for key, value in settings.flat_defaults(schema).items():
        if is_inherited(key) and key not in {*inherited, *_FOLDER_KEYS}:
            OmegaConf.update(composed, key, value, merge=False)
    _anchor_new_paths(composed, command, inherited, earlier)
    _update(composed, inherited)
    return settings.to_config(composed, schema, command.names)


def _exp_dir(composed: DictConfig) -> Path:
    return Path(str(composed.exp_dir)).expanduser()


def _is_under(key: str, names: Collection[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _belongs_to_run(key: str) -> bool:
    return not _is_under(key, _PER_COMMAND_KEYS)


def _has_both_ends(saved: dict[str, Any], given_earlier: set[str]) -> bool:
    return all(key in given_earlier and saved[key] is not None for key in END_KEYS)


def _read_given(checkpoint: Checkpoint | None) -> Given | None:
    """Return the checkpoint's record of what earlier commands gave, if it has one."""
    record = checkpoint.state["given"] if checkpoint else None
    return Given(**record) if record else None


def _without_lost_folders(saved: dict[str, Any], earlier: Given | None) -> dict[str, Any]:
    """Drop each default folder that is gone, since the run may have moved to this machine."""
    defaults = set(_FOLDER_KEYS) - set(earlier.keys if earlier else ())
    return {
        key: value for key, value in saved.items() if key not in defaults or Path(value).is_dir()
    }


def _can_inherit(key: str, composed: DictConfig, schema: type[RunConfig]) -> bool:
    if _AUTOMATIC_VALUES.get(key, _ABSENT) == _select(composed, key):
        return False
    return _belongs_to_run(key) and _is_under(key, settings.known_keys(schema))


def _keys_from_omitted_groups(
    earlier: Given | None, command: Command, saved: dict[str, Any]
) -> set[str]:
    """Return the run's settings that may come from a group which this command does not repeat."""
    if earlier is None:
        return set(saved)
    left_out = earlier.groups.keys() - command.groups.keys()
    sections = {key.partition(".")[0] for key in saved}
    if left_out - sections:  # A preset such as +exp=tiny may set anything.
        return set(saved)
    return {key for key in saved if _is_under(key, left_out)}


def _infer_given_keys(
    composed: DictConfig, schema: type[RunConfig], saved: dict[str, Any], keys: set[str]
) -> set[str]:
    """Return those of `keys` that must be given to turn `composed` into the run's config."""
    raw = flatten(settings.to_dict(composed, resolve=False), whole=())
    differing = {
        key: saved[key]
        for key in sorted(keys)
        if raw.get(key, _ABSENT) != saved[key] and _can_inherit(key, composed, schema)
    }
    # A list or an interpolation may follow from the others, as data.train does from data.subset.
    for key in list(differing):
        if not isinstance(raw.get(key), list) and "${" not in str(raw.get(key)):
            continue
        others = {name: value for name, value in differing.items() if name != key}
        if _resolve_with(composed, schema, others).get(key, _ABSENT) == saved[key]:
            differing = others
    return set(differing)


def _resolve_with(
    composed: DictConfig, schema: type[RunConfig], values: dict[str, Any]
) -> dict[str, Any]:
    """Return the flat config that `composed` gives with `values`, or {} if that is refused."""
    trial = copy.deepcopy(composed)
    _update(trial, values)
    try:
        return flatten(asdict(settings.to_config(trial, schema, set())), whole=())
    except (Refused, OmegaConfBaseException):
        return {}


def _keys_from_new_choices(command: Command, saved: dict[str, Any]) -> Iterator[str]:
    """Yield the keys in the file of a choice such as optim=adamw, unless the run has made it."""
    for group, choice in command.groups.items():
        values = flatten(command.read(group, choice), f"{group}.")
        if saved.get(f"{group}.name") != values.get(f"{group}.name"):
            yield from values


def _anchor_new_paths(
    composed: DictConfig, command: Command, inherited: dict[str, Any], earlier: Given | None
) -> None:
    """Make this command's relative paths absolute, if the run was started in another folder.

    This concerns recipes that read paths from the current folder. The run's own folder is
    inherited, and new paths would otherwise be looked for there.
    """
    run_corpus_dir = inherited.get("data.corpus_dir")
    if (
        run_corpus_dir is None
        or composed.data.corpus_dir != "."
        or Path(run_corpus_dir) == Path.cwd()
    ):
        return

    was_given = earlier is not None and "data.corpus_dir" in earlier.keys

    def anchor(entry: str) -> str:
        is_here = bool(glob.glob(entry)) or Path(entry).exists()
        is_in_corpus_dir = was_given and Path(run_corpus_dir, entry).exists()
        return str(Path(entry).absolute()) if is_here and not is_in_corpus_dir else entry

    for key in command.keys & {"data.train", "data.dev", "data.test"}:
        entries = OmegaConf.select(composed, key)
        if isinstance(entries, str):
            entries = [entries]
        if entries:
            _update(composed, {key: [anchor(str(entry)) for entry in entries]})


def _describe_changes(composed: DictConfig, inherited: dict[str, Any]) -> Iterator[str]:
    """Yield `key=value` for each inherited setting that would otherwise have another value."""
    for key, value in inherited.items():
        composed_value = _select(composed, key)
        if key in _FOLDER_KEYS:
            composed_value = str(Path(str(composed_value)).expanduser().absolute())
        if composed_value != value:
            yield f"{key}={_format_value(value)}"


def _format_value(value: Any) -> str:
    """Return `value` as a command line would give it."""
    if isinstance(value, list):
        items = [_format_value(item) for item in value[:_MAX_SHOWN_ITEMS]]
        if len(value) > _MAX_SHOWN_ITEMS:
            items.append("...")
        return f"[{','.join(items)}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _select(composed: DictConfig, key: str) -> Any:
    return OmegaConf.select(composed, key, throw_on_resolution_failure=False)


def _update(composed: DictConfig, values: dict[str, Any]) -> None:
    for key, value in values.items():
        OmegaConf.update(composed, key, settings.escape_values(value), merge=False, force_add=True)
