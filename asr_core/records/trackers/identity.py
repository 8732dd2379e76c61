"""The file that ties the starts of a run to one run in each tracker."""

import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from asr_core.storage import files

FOLDER = "trackers"  # in exp_dir
_FILE = "run.json"
# These may differ between two attempts that give the same curves.
_MACHINE_KEYS = (
    "device",
    "exp_dir",
    "distributed.",
    "memory.",
    "data.num_workers",
    "train.max_minutes",
    "train.micro_batch_seconds",
    "train.trackers",
)


@dataclass(frozen=True)
class Identity:
    """A run as the trackers know it.

    Args:
        id: A random name that all its starts share.
        exp_dir: Its folder's real path.
        settings: Its settings, by dotted keys.
    """

    id: str
    exp_dir: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """The name to show, which is the end of the run's path."""
        return "/".join(Path(self.exp_dir).parts[1:][-2:])

    @property
    def folder(self) -> Path:
        """The folder for the files of the trackers."""
        return Path(self.exp_dir, FOLDER)


def read_identity(exp_dir: Path) -> Identity | None:
    """Return the identity that is stored in `exp_dir`, if there is an intact one."""
    try:
        return Identity(**files.read_json_or(exp_dir / FOLDER / _FILE, None))
    except TypeError:
        return None


def renew_identity(exp_dir: Path, settings: dict[str, Any], *, is_resume: bool) -> Identity:
    """Store and return the identity of a start in `exp_dir` with these `settings`.

    It is the earlier one if the start `is_resume`, or if it repeats an attempt that has left no
    checkpoint. A copy of a run's folder goes its own way, and so gets a new one.
    """
    exp_dir = exp_dir.resolve()
    name = uuid.uuid4().hex
    earlier = read_identity(exp_dir)
    if earlier and not _is_copy(earlier, exp_dir):
        is_repeat = _without_machine(earlier.settings) == _without_machine(settings)
        if is_resume or is_repeat:
            name = earlier.id
    identity = Identity(name, str(exp_dir), settings)
    if identity != earlier:
        identity.folder.mkdir(exist_ok=True)
        files.write_json(identity.folder / _FILE, asdict(identity))
    return identity


def _is_copy(earlier: Identity, exp_dir: Path) -> bool:
    original = Path(earlier.exp_dir)
    stored = read_identity(original)
    return stored is not None and stored.id == earlier.id and not original.samefile(exp_dir)


def _without_machine(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(_MACHINE_KEYS)}
