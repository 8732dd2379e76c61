"""Write AN4 as tables for the custom recipe: its audio alone, and a tenth of its transcripts."""

import argparse
import csv
import runpy
from pathlib import Path
from typing import Any

from asr_core.data import Utterance
from asr_core.system.resources import RECIPES
from asr_core.tokenizer import TextConfig


def read_set(corpus: Path, name: str) -> list[Utterance]:
    recipe = runpy.run_path(str(RECIPES / "an4" / "data.py"))
    config = recipe["DataConfig"](corpus_dir=str(corpus.absolute()))
    return list(recipe["read_parts"](config, [name], TextConfig()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("folder", type=Path, help="where to write")
    arguments = parser.parse_args()
    sets = {name: read_set(arguments.corpus, name) for name in ("train", "dev", "test")}
    tables = {"tenth": sets["train"][::10], "dev": sets["dev"], "test": sets["test"]}
    rows: dict[str, list[Any]] = {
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
