"""The versions of a run's stored files. Older ones are upgraded in memory as they are read.

Nothing on the disk changes, and other modules see only the newest form. Plans and prepared data are
upgraded by `asr_core.data.upgrade`.
"""

import copy
from pathlib import Path
from typing import Any

import yaml

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.storage import files

FORMAT_VERSION = 6

# The settings that a release may have left out, each with the value that stands for what it did.
_ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "data": {
        "weights": None,
        "max_empty": 1.0,
        "max_left_out": 1.0,
        "noise_dir": None,
        "rir_dir": None,
    },
    "text": {"language": None, "markers": "remove", "replace": None},
    "train": {"best_by": "auto", "ema_decay": None, "accelerate": False, "patience": None},
    "optim": {"target": None, "args": {}, "groups": []},
    "schedule": {"target": None, "args": {}},
    "distributed": {"join_seconds": None, "shard_optimizer": False},
    "checkpoint": {"accept_model_change": False},
    "decode": {"weights": None, "name": None, "chunk_ms": None, "ctc_weight": None},
}
# The same for the keys of state.json.
_ADDED_STATE: dict[str, Any] = {
    "files": [
        "config.yaml",
        "model.safetensors",
        "optimizer.safetensors",
        "state.json",
        "tokenizer.model",
    ],
    "run": None,
    "best": {},
    "best_by": "wer",
    "dev_set": None,
    "given": None,
    "model_signature": None,
    "model_since_step": 0,
    "recipe_code": None,
}


def with_version(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with the versions of the format and of the library added."""
    return state | {"format_version": FORMAT_VERSION, "written_by": __version__}


def check_version(path: Path) -> None:
    """Refuse the state.json at `path` if its format is newer. The file may be damaged."""
    state = files.read_json_or(path, None)
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Refused(
            f"{path.parent} has format version {version}, and asr-core {__version__} reads "
            f"versions up to {FORMAT_VERSION}. Upgrade asr-core."
        )


def read_state(path: Path) -> dict[str, Any]:
    """Read and upgrade the state.json at `path`. Its `format_version` stays as it was."""
    state: dict[str, Any] = files.read_json(path)
    if state["format_version"] == FORMAT_VERSION:
        return state
    state = copy.deepcopy(_ADDED_STATE) | state
    # Versions 1 to 5 have the best WER among the meters, apart from the other scores.
    value = state["meters"].pop("best_wer")
    step = state["meters"].pop("best_step")
    if value is not None:
        state["best"]["wer"] = {"value": value, "step": step, "higher_is_better": False}
    return state


def read_config(path: Path) -> dict[str, Any]:
    """Read and upgrade the config.yaml of a checkpoint or a run, at `path`."""
    config: dict[str, Any] = yaml.safe_load(path.read_bytes())
    for section, added in _ADDED_SETTINGS.items():
        settings = config.setdefault(section, {})
        for key, value in added.items():
            settings.setdefault(key, copy.deepcopy(value))
    config["data"].pop("text_rules", None)  # There is only one set of rules.
    model = config.get("model")
    if isinstance(model, dict) and model.get("family") == "wav2vec2":
        model["family"] = "encoder"  # It is one of the encoders.
    return config


def read_crashes(path: Path) -> dict[str, Any]:
    """Read and upgrade a run's crashes.json at `path`.

    Release 0.1.0 listed the isolated utterances without their times.
    """
    crashes: dict[str, Any] = files.read_json(path)
    if isinstance(crashes["isolated"], list):
        crashes["isolated"] = dict.fromkeys(crashes["isolated"], path.stat().st_mtime)
    added: dict[str, Any] = {"holds": {}, "wary": {}, "unfinished_validations": 0}
    return added | {"unfinished_at": None, "save_at": None} | crashes
