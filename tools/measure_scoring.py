"""Measure how long `asr score` takes for one long line, with alternatives and without.

    python tools/measure_scoring.py [--words 10000]

The figures are seconds of CPU time within one process, and the least of three runs.
"""

import argparse
import io
import random
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from asr_core.cli.score import score_files
from asr_core.system.tables import format_table

_VOCABULARY = [f"W{number}" for number in range(5000)]
_CHOICE = "{ OK / OKAY / @ }"
# The alternatives in the reference and in the hypothesis, for each column.
_CASES = {
    "plain": (0, 0),
    "1 in REF": (1, 0),
    "1 in HYP": (0, 1),
    "1 in each": (1, 1),
    "500 in each": (500, 500),
}


def with_errors(words: list[str], share: float, draw: random.Random) -> list[str]:
    """Substitute, delete and insert words, in the ratio 3 to 1 to 1."""
    heard = []
    for word in words:
        if draw.random() < share:
            other = draw.choice(_VOCABULARY)
            heard += draw.choices([[other], [], [word, other]], weights=[3, 1, 1])[0]
        else:
            heard.append(word)
    return heard


def trn_line(words: list[str], num_choices: int) -> str:
    parts = list(words)
    for number in range(num_choices):
        parts[(2 * number + 1) * len(words) // (2 * num_choices)] += f" {_CHOICE}"
    return f"{' '.join(parts)} (talk)\n"


def seconds_to_score(reference: str, hypothesis: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ref.trn").write_text(reference)
        Path(folder, "hyp.trn").write_text(hypothesis)
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            score_files(Path(folder, "ref.trn"), [Path(folder, "hyp.trn")])
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=10_000)
    num_words = parser.parse_args().words
    draw = random.Random(0)
    said = draw.choices(_VOCABULARY, k=num_words)
    rows = []
    for share in (0.0, 0.1, 0.5):
        heard = with_errors(said, share, draw)
        row = [f"{100 * share:.0f} %"]
        for in_reference, in_hypothesis in _CASES.values():
            lines = trn_line(said, in_reference), trn_line(heard, in_hypothesis)
            row.append(f"{min(seconds_to_score(*lines) for _ in range(3)):.2f}")
        rows.append(row)
    print(format_table(("errors", *_CASES), rows))


if __name__ == "__main__":
    main()
