"""`asr new`: a working fork of a recipe."""

import os
import re
import shlex
import shutil
from pathlib import Path

from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.system.resources import RECIPES


def copy_recipe(name: str, folder: Path) -> None:
    """Copy the recipe called `name` into `folder`, which must be new or empty."""
    names = sorted(path.parent.name for path in RECIPES.glob("*/train.py"))
    if name not in names:
        raise Refused(f"There is no recipe {name}. Choose one of {', '.join(names)}.")
    files.require_unused(folder)
    files.make_folder(folder, "the folder")
    for path in (RECIPES / name).iterdir():
        if path.suffix == ".md":
            page = _adapt_readme(path.read_text("utf-8"), name, folder)
            files.write_text(folder / path.name, page)
        elif path.suffix in (".py", ".sh", ".yaml"):
            shutil.copyfile(path, folder / path.name)
    shutil.copyfile(RECIPES / "slurm.sh", folder / "slurm.sh")
    (folder / "run.sh").chmod(0o755)
    print(f"Copied the {name} recipe to {folder}. Edit it, and run {folder / 'run.sh'}.")


def _adapt_readme(page: str, name: str, folder: Path) -> str:
    """Point the page's commands at the copy, and turn links that it cannot follow into names."""
    page = page.replace(f"recipes/{name}/run.sh", shlex.quote(os.path.join(".", folder, "run.sh")))
    return re.sub(r"\[([^\]]+)\]\(\.\./\.\./([^)#]+)[^)]*\)", r"\1 (asr-core's `\2`)", page)
