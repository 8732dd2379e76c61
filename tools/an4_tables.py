"""Write AN4 as tables for the custom recipe: its audio alone, and a tenth of its transcripts."""

import argparse
import csv
import runpy
from pathlib import Path

from asr_core.resources import RECIPES
from asr_core.tokenizer import TextConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("folder", type=Path, help="where to write")
    arguments = parser.parse_args()
    recipe = runpy.run_path(str(RECIPES / "an4" / "data.py"))
    config = recipe["DataConfig"](corpus_dir=str(arguments.corpus.absolute()))
    sets = {x: recipe["read_parts"](config, [x], TextConfig()) for x in ("train", "dev", "test")}
    tables = {"tenth": sets["train"][::10], "dev": sets["dev"], "test": sets["test"]}
    rows = {
        name: [["path", "text"], *([x.audio, x.text] for x in each)]
        for name, each in tables.items()
    }
    rows["audio"] = [["path"], *([each.audio] for each in sets["train"])]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, table in rows.items():
        with (arguments.folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(table)


if __name__ == "__main__":
    main()
