"""`asr new`: a working fork of a recipe."""

import shutil
from pathlib import Path

from asr_core import files
from asr_core.errors import Refused
from asr_core.resources import RECIPES


def copy_recipe(name: str, folder: Path) -> None:
    names = sorted(path.parent.name for path in RECIPES.glob("*/train.py"))
    if name not in names:
        raise Refused(f"There is no recipe {name}. Choose one of {', '.join(names)}.")
    files.require_unused(folder)
    files.make_folder(folder, "the folder")
    for path in (RECIPES / name).iterdir():
        if path.suffix in (".py", ".sh", ".yaml", ".md"):
            shutil.copyfile(path, folder / path.name)
    (folder / "run.sh").chmod(0o755)
    print(f"Copied the {name} recipe to {folder}. Edit it, and run {folder / 'run.sh'}.")
