"""What several benchmarks need: subcommands, real corpora, peak memory and error counts."""

import argparse
import csv
import inspect
import re
import runpy
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import psutil
from rapidfuzz.distance import Levenshtein
from scipy.stats import mannwhitneyu

from asr_core.data import Utterance
from asr_core.drill.jobs import Process
from asr_core.scoring.alignment import count_errors
from asr_core.scoring.rates import WER
from asr_core.system.resources import RECIPES
from asr_core.text import TextConfig

RATE = 16_000
BARE = TextConfig(case="lower", punctuation="remove")


class Commands:
    """A command line with a subcommand for each function that is added to it."""

    def __init__(self, module: str, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(f"python -m {module}", description=description)
        self._subparsers = self._parser.add_subparsers(required=True, metavar="COMMAND")

    def add(self, function: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        """Add a subcommand with the name and the docstring of `function`, and return its parser."""
        text = inspect.getdoc(function) or ""
        parser = self._subparsers.add_parser(
            function.__name__.replace("_", "-"), help=text.partition("\n")[0], description=text
        )
        parser.set_defaults(function=function)
        return parser

    def run(self) -> None:
        """Parse the command line, and call the chosen function with the arguments."""
        args = self._parser.parse_args()
        args.function(args)


def read_parts(recipe: str, corpus: Path, parts: list[str]) -> list[Utterance]:
    """Read `parts` of the `corpus` with the `data.py` of `recipe`."""
    module = runpy.run_path(str(RECIPES / recipe / "data.py"))
    config = module["DataConfig"](corpus_dir=str(corpus.absolute()))
    return list(module["read_parts"](config, parts, TextConfig()))


def read_an4(corpus: Path, name: str) -> list[Utterance]:
    """Read the set `name` of the AN4 `corpus`: "train", "dev" or "test"."""
    return read_parts("an4", corpus, [name])


def read_halves(corpus: Path) -> dict[str, list[Utterance]]:
    """Return a "dev" and a "test" set of `corpus`.

    AN4 has its own. LibriSpeech's parts are split in two, in which the speakers take turns.
    """
    if (corpus / "etc").is_dir():
        return {name: read_an4(corpus, name) for name in ("dev", "test")}
    parts = sorted(path.name for path in corpus.iterdir() if path.is_dir())
    by_speaker = defaultdict(list)
    for utterance in read_parts("librispeech", corpus, parts):
        by_speaker[utterance.speaker].append(utterance)
    halves = {}
    for first, name in enumerate(("dev", "test")):
        rounds = zip_longest(*(utterances[first::2] for utterances in by_speaker.values()))
        halves[name] = [utterance for turns in rounds for utterance in turns if utterance]
    return halves


def write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table of `rows` under a `header` to `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def process_tree(process: Process) -> list[psutil.Process]:
    """Return `process` and its descendants."""
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def wait_for_peak_bytes(process: Process, output: Path) -> int:
    """Wait for `process`, and return the highest resident peak of it or of any descendant.

    This polls the kernel's record, since the figure of `wait4` starts from this process's own.
    If the process fails, exit and point to its `output`.
    """
    peak_kb = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for member in process_tree(process):
                status = Path(f"/proc/{member.pid}/status").read_text()
                if match := re.search(r"VmHWM:\s*(\d+)", status):
                    peak_kb = max(peak_kb, int(match[1]))
        time.sleep(0.1)
    if process.wait():
        sys.exit(f"The job has failed: see {output}")
    return 1024 * peak_kb


def wer(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Return the word error rate of `hypotheses` against `references`, in per cent."""
    errors = sum(count_errors(a, b, WER) for a, b in zip(references, hypotheses, strict=True))
    return 100 * errors / sum(len(text.split()) for text in references)


def match_words(reference: list[str], hypothesis: list[str]) -> list[int | None]:
    """Return the index in `reference` of each word of `hypothesis`, or None for an insertion."""
    indices: list[int | None] = [None] * len(hypothesis)
    for step in Levenshtein.opcodes(reference, hypothesis):
        if step.tag in ("equal", "replace"):
            indices[step.dest_start : step.dest_end] = range(step.src_start, step.src_end)
    return indices


def mark_correct(reference: list[str], hypothesis: list[str]) -> list[bool]:
    """Return whether each word of `hypothesis` equals the one of `reference` that it matches."""
    pairs = zip(hypothesis, match_words(reference, hypothesis), strict=True)
    return [index is not None and reference[index] == word for word, index in pairs]


def auc(confidences: Sequence[float], is_correct: Sequence[bool]) -> float:
    """Return the area under the ROC curve of `confidences` as a predictor of `is_correct`."""
    pairs = list(zip(confidences, is_correct, strict=True))
    right = [confidence for confidence, correct in pairs if correct]
    wrong = [confidence for confidence, correct in pairs if not correct]
    return float(mannwhitneyu(right, wrong).statistic) / (len(right) * len(wrong))
