"""Building the site with Zensical."""

import shutil
import subprocess
import sys
from pathlib import Path

_PATTERNS = ("*.md", "LICENSE", "docs/**/*.md", "docs/**/*.png", "docs/*.css")


def build(root: Path, folder: Path) -> int:
    """Build the manual of the checkout `root` in `folder`/site, and return the exit status.

    A warning, such as that of a broken link, is a failure. The generator takes all of one folder,
    so the pages are first copied to one that has nothing else, with their relative links intact.
    """
    shutil.rmtree(folder, ignore_errors=True)
    for pattern in _PATTERNS:
        for path in root.glob(pattern):
            copy = folder / "pages" / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    shutil.copyfile(root / "docs" / "site.yml", folder / "mkdocs.yml")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    return subprocess.run(command, cwd=folder, check=False).returncode
