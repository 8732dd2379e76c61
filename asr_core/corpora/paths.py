"""Finding the files that a manifest names, from any working directory."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from asr_core.storage.suffixes import SUFFIXES

_PLACEHOLDER = re.compile(r"(\$\w+|\$?\{\w+\})/")  # SpeechBrain's $data_root/ and {data_root}/


def choose_base(manifest: Path, audio_dir: str | None, names: Sequence[str]) -> Path:
    """Return the folder from which the most of a manifest's relative paths lead to a file.

    Args:
        manifest: The manifest. The folders around it are candidates.
        audio_dir: The user's choice, which wins a tie.
        names: A sample of the paths.
    """
    home = manifest if manifest.is_dir() else manifest.parent
    folders = [Path(audio_dir)] if audio_dir else []
    # Common Voice has clips/. Kaldi's paths start from the folder that holds data/.
    folders += [home, home / "clips", *home.parents[:3], Path.cwd()]
    # These are the folders of LJSpeech, MLS, FLEURS and TED-LIUM.
    shipped = [home / "wavs", home / "audio", home / "audio" / manifest.stem, home / manifest.stem]
    folders += filter(os.path.isdir, [*shipped, home.parent / "sph"])

    def count_found(folder: Path) -> int:
        return sum(1 for name in names if os.path.exists(locate(folder, name)))

    return max(folders, key=count_found)


def locate(base: Path, name: str) -> Path:
    """Return the path of `name` under `base`, in the spelling that exists, if any does.

    Other systems write accents in another normal form, and folders with backslashes. A
    placeholder at the start of `name` stands for `base`.
    """
    name = os.path.expanduser(name.replace("\0", " "))
    placeholder = _PLACEHOLDER.match(name)
    if placeholder and not os.path.isdir(base / placeholder[0]):
        name = name[placeholder.end() :]
    if not name.isascii() or "\\" in name:
        for spelling in (name, name.replace("\\", "/")):
            composed = unicodedata.normalize("NFC", spelling)
            decomposed = unicodedata.normalize("NFD", spelling)
            for form in (spelling, composed, decomposed):
                if os.path.exists(base / form):
                    return base / form
    if not name.lower().endswith(SUFFIXES) and not os.path.exists(base / name):
        # Early releases of Common Voice leave the suffix out.
        for suffix in SUFFIXES:
            if os.path.isfile(base / f"{name}{suffix}"):
                return base / f"{name}{suffix}"
    return base / name
