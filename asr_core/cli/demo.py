"""`asr demo`: a synthetic corpus, taken through the LibriSpeech recipe."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from asr_core.cli.synthesis import PARTS, synthesise_corpus
from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.system import processes
from asr_core.system.resources import RECIPES


def run_demo(folder: Path, overrides: list[str]) -> int:
    """Synthesise a corpus in `folder`, train and decode with `overrides`, and print the WER.

    Returns the recipe's exit status.
    """
    _refuse_foreign_folder(folder)
    files.make_folder(folder, "--dir")
    synthesise_corpus(folder / "corpus")
    train, dev, test = PARTS
    settings = [
        "+exp=demo",
        "exp_dir=exp",
        "data.corpus_dir=corpus",
        "data.prepared_dir=prepared",
        f"data.train=[{train}]",
        f"data.dev=[{dev}]",
        f"data.test=[{test}]",
        *overrides,
    ]
    command = ["bash", str(RECIPES / "librispeech" / "run.sh"), "--stage", "2", *settings]
    recipe = subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHON": sys.executable})
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda *_: recipe.terminate())
    code = recipe.wait()
    if code:
        return code
    exp_dirs = [word.partition("=")[2] for word in settings if word.startswith("exp_dir=")]
    exp_dir = folder / exp_dirs[-1]
    result = files.read_json_or(exp_dir / "decode" / test / "greedy" / "wer.json", None)
    if result:
        print(
            f"\nThe run is in {exp_dir}.\nWER on synthetic speech, in voices not trained on: "
            f"{result['wer']:.2f} % ({result['errors']} errors in {result['words']} words)"
        )
    return 0


def _refuse_foreign_folder(folder: Path) -> None:
    """Refuse to train on somebody's corpus, or to go on with their run and prune it."""
    if all((folder / "corpus" / part).is_dir() for part in PARTS):
        return
    for name in ("corpus", "exp"):
        if os.path.lexists(folder / name):
            raise Refused(f"{folder / name} is not the demo's. Name another folder with --dir.")
