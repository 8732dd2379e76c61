"""Generate the manual's reference pages, and build its site in build/manual/site."""

import argparse
import sys
from pathlib import Path

from tools.manual import commands, interface, keys, presets, site
from tools.manual.markdown import NOTICE, ROOT

REFERENCE = ROOT / "docs" / "reference"


def generate_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    pages = {"keys.md": keys.render(), "presets.md": presets.render()}
    pages["commands.md"] = commands.render()
    pages |= {f"python/{name}": text for name, text in interface.render().items()}
    return {REFERENCE / name: f"{NOTICE}\n\n{text}\n" for name, text in pages.items()}


def find_outdated(pages: dict[Path, str], folder: Path) -> list[Path]:
    """Return the generated files in `folder` that differ from `pages`, or are in one alone."""
    stored = {path: path.read_text("utf-8") for path in folder.rglob("*.md")}
    generated = {path for path, text in stored.items() if text.startswith(NOTICE)}
    return sorted(path for path in generated | set(pages) if stored.get(path) != pages.get(path))


def main() -> int:
    """Run the command line, and return the exit status."""
    parser = argparse.ArgumentParser("python -m tools.manual", description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on a page that is out of date")
    options = parser.parse_args()
    pages = generate_pages()
    outdated = find_outdated(pages, REFERENCE)
    if outdated and options.check:
        names = ", ".join(str(path.relative_to(ROOT)) for path in outdated)
        print(f"Out of date: {names}. Run `python -m tools.manual`.", file=sys.stderr)
        return 1
    for path in outdated:
        if path in pages:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(pages[path], "utf-8")
        else:
            path.unlink()
    return site.build(ROOT, ROOT / "build" / "manual")


if __name__ == "__main__":
    sys.exit(main())
