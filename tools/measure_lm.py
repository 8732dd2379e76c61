"""Time the first and the second opening of a large made-up ARPA model, each in a new process."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.language import LanguageResources
from asr_core.tokenizer import TextConfig, Tokenizer

LETTERS = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


def write_model(path: Path, vocabulary: int, count: int) -> None:
    """Four orders in no sequence. Each n-gram extends one of the order below by a random word."""
    random = np.random.default_rng(0)
    made = {"".join(random.choice(LETTERS, random.integers(4, 12))) for _ in range(vocabulary)}
    words = ["<s>", "</s>", "<unk>", *sorted(made)]
    levels = [np.arange(len(words))[:, None]]
    for share in (0.25, 0.4, 0.35):
        size, keys = round(share * (count - len(words))), len(levels[-1]) * len(words)
        before, last = np.divmod(random.choice(keys, size, replace=False), len(words))
        levels.append(np.column_stack([levels[-1][before], last]))
    with path.open("w") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(level)}\n" for n, level in enumerate(levels, 1))
        for order, level in enumerate(levels, 1):
            file.write(f"\n\\{order}-grams:\n")
            for block in np.array_split(level, 1 + len(level) // 100_000):
                for row, (a, b) in zip(
                    block.tolist(), random.random((len(block), 2)).tolist(), strict=True
                ):
                    backoff = f"\t{-b:.6f}" if order < len(levels) else ""
                    file.write(f"{-6 * a:.6f}\t{' '.join([words[n] for n in row])}{backoff}\n")
        file.write("\n\\end\\\n")


def open_model(path: Path, lexicon: str | None) -> None:
    """All that a search needs of it, up to the score of a first word."""
    tokenizer, process = Tokenizer.of_symbols(LETTERS), psutil.Process()
    config = DecodeConfig("prefix_beam", lm=str(path), lexicon=lexicon)
    before, started = process.memory_info().data, time.perf_counter()
    words = LanguageResources(config, tokenizer, TextConfig()).words()
    assert not words.is_by_characters and words.outlook("A") < 0 and words.ngram
    words.score(words.start, next(iter(words.ids)))
    seconds, own = time.perf_counter() - started, (process.memory_info().data - before) / 1e6
    count = sum(len(level.keys) for level in words.ngram.levels)
    print(f"{count:,} n-grams, lexicon={lexicon}: {seconds:.2f} s, {own:.0f} MB of its own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ngrams", type=int, default=20_000_000)
    parser.add_argument("--words", type=int, default=200_000)
    parser.add_argument("--open", type=Path, help="just open this model, once")
    parser.add_argument("--lexicon", help="as decode.lexicon")
    arguments = parser.parse_args()
    if arguments.open:
        open_model(arguments.open, arguments.lexicon)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "lm.arpa"), arguments.words, arguments.ngrams)
        print(f"The file has {path.stat().st_size / 1e6:.0f} MB.", flush=True)
        for more in ([], [], ["--lexicon", "lm"]):
            command = [sys.executable, __file__, "--open", str(path), *more]
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True)


if __name__ == "__main__":
    main()
