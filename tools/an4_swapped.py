"""Write a copy of AN4 in which 5 % of the training utterances have one another's transcripts.

`swapped.txt` lists them, and `train.csv` is the damaged training set as a table.
"""

import argparse
import csv
import random
import shutil
from pathlib import Path

from an4_tables import read_set


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("folder", type=Path, help="where to write")
    arguments = parser.parse_args()
    corpus, folder = arguments.corpus.absolute(), arguments.folder
    train, dev = read_set(corpus, "train"), read_set(corpus, "dev")

    by_text = {each.text: each for each in train}  # equal transcripts would be no damage
    chosen = random.Random(0).sample(list(by_text.values()), round(0.05 * len(train)))
    wrong = {each.id: chosen[n - 1].text for n, each in enumerate(chosen)}

    shutil.copytree(corpus / "etc", folder / "etc", copy_function=shutil.copyfile)
    (folder / "wav").symlink_to(corpus / "wav")
    lines = (f"{wrong.get(each.id, each.text)} ({each.id})\n" for each in train + dev)
    (folder / "etc/an4_train.transcription").write_text("".join(lines), encoding="utf-8")
    (folder / "swapped.txt").write_text("".join(f"{x}\n" for x in wrong), encoding="utf-8")
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([each.id, each.audio, wrong.get(each.id, each.text)] for each in train)
        csv.writer(file).writerows([["id", "path", "text"], *rows])


if __name__ == "__main__":
    main()
