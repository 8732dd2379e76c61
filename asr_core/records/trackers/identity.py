"""The file that ties the starts of a run to one run in each tracker."""

import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from asr_core.storage import files

FOLDER = "trackers"  # in exp_dir
_FILE = "run.json"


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
    from asr_core.config import MACHINE_KEYS  # This imports torch, which a sender does without.

    exp_dir = exp_dir.resolve()
    name = uuid.uuid4().hex
    earlier = read_identity(exp_dir)
    if earlier and not _is_copy(earlier, exp_dir):
        changed = (key for key, value in settings.items() if earlier.settings.get(key) != value)
        if is_resume or all(key.startswith((*MACHINE_KEYS, "train.trackers")) for key in changed):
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
