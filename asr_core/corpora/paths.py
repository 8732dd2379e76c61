"""Finding the files that a manifest names, from any working directory."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from asr_core.storage.suffixes import SUFFIXES


def choose_base(manifest: Path, audio_dir: str | None, names: Iterable[str]) -> Path:
    """The folder in which most of a sample of relative `names` exist; of equals, the first."""
    home = manifest if manifest.is_dir() else manifest.parent
    folders = [Path(audio_dir)] if audio_dir else []
    # Common Voice has clips/. Kaldi's paths start from the folder that holds data/.
    folders += [home, home / "clips", *home.parents[:3], Path.cwd()]
    names = list(names)
    return max(folders, key=lambda folder: sum(os.path.exists(locate(folder, x)) for x in names))


def locate(base: Path, name: str) -> Path:
    """Other systems write accents in another normal form, and folders with backslashes."""
    name = os.path.expanduser(name.replace("\0", " "))
    if not name.isascii() or "\\" in name:
        for spelling in (name, name.replace("\\", "/")):
            for form in (spelling, *(unicodedata.normalize(f, spelling) for f in ("NFC", "NFD"))):
                if os.path.exists(base / form):
                    return base / form
    if not name.lower().endswith(SUFFIXES) and not os.path.exists(base / name):
        # Early releases of Common Voice leave the suffix out.
        longer = (base / f"{name}{suffix}" for suffix in SUFFIXES)
        return next(filter(os.path.isfile, longer), base / name)
    return base / name
