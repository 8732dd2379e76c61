"""Single components, without a run: the optimizers, a large language model, compressed audio."""

import argparse
import logging
import math
import multiprocessing
import os
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
import psutil
import soundfile
import torch

from asr_core import audio
from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import DataConfig, prepare_set
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.language import LanguageResources
from asr_core.optim import Madam
from asr_core.run.memory import Memory
from asr_core.system.tables import format_table
from asr_core.text import TextConfig
from asr_core.tokenizer import Tokenizer
from benchmarks.loops import NUM_CLASSES, SMALL_MODEL, recipe
from benchmarks.shared import Commands
from benchmarks.synthetic import RATE

_LETTERS = list(string.ascii_uppercase)
_NUM_SEGMENTS = 1000
_CODECS = {".mp3": "libmp3lame", ".m4a": "aac", ".webm": "libopus"}
_FORMATS = [("mp3", 16_000, 1), ("mp3", 44_100, 2), ("m4a", 16_000, 1), ("webm", 48_000, 1)]
T = TypeVar("T")


def optimizers(args: argparse.Namespace) -> None:
    """Time one step of each optimizer on the training benchmark's model, on one thread."""
    torch.set_num_threads(1)
    Memory(torch.device("cpu"), None).apply_cap()  # This sets the allocator up as in training.
    model = recipe.build_model(recipe.ModelConfig(**SMALL_MODEL), 80, NUM_CLASSES)
    params = list(model.parameters())
    by_name = {
        "Adam": torch.optim.Adam(params),
        "Adam, fused": torch.optim.Adam(params, fused=True),
        "Madam": Madam(params, limit_grad_factor=math.inf),
        "Madam, l2_period=2": Madam(params, limit_grad_factor=math.inf, l2_period=2),
    }
    times: dict[str, list[float]] = {name: [] for name in by_name}
    for _ in range(8):
        for param in params:
            param.grad = torch.randn_like(param)
        for name, optimizer in by_name.items():
            times[name].append(_timed(optimizer.step)[0])
    means = {name: statistics.mean(each[2:]) for name, each in times.items()}
    rows = [(name, f"{1000 * x:.0f}", f"{x / means['Adam']:.1f}") for name, x in means.items()]
    print(format_table(("optimizer", "ms", "times Adam"), rows))


def lm(args: argparse.Namespace) -> None:
    """Time the first and later openings of a large made-up ARPA model, each in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        path = Path(folder, "lm.arpa")
        _write_arpa(path, args.words, args.ngrams)
        print(f"The file has {path.stat().st_size / 1e6:.0f} MB.", flush=True)
        for lexicon in (None, None, "lm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(_open_arpa, path, lexicon).result(), flush=True)


def _write_arpa(path: Path, num_words: int, num_ngrams: int) -> None:
    """Write an unsorted 4-gram. Each n-gram extends one of the order below by a random word."""
    rng = np.random.default_rng(0)
    vocabulary = {"".join(rng.choice(_LETTERS, rng.integers(4, 12))) for _ in range(num_words)}
    words = ["<s>", "</s>", "<unk>", *sorted(vocabulary)]
    levels = [np.arange(len(words))[:, None]]
    for share in (0.25, 0.4, 0.35):
        size = round(share * (num_ngrams - len(words)))
        keys = rng.choice(len(levels[-1]) * len(words), size, replace=False)
        prefixes, last_words = np.divmod(keys, len(words))
        levels.append(np.column_stack([levels[-1][prefixes], last_words]))
    with path.open("w") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(level)}\n" for n, level in enumerate(levels, 1))
        for order, level in enumerate(levels, 1):
            file.write(f"\n\\{order}-grams:\n")
            for block in np.array_split(level, 1 + len(level) // 100_000):
                draws = rng.random((len(block), 2)).tolist()
                for row, (a, b) in zip(block.tolist(), draws, strict=True):
                    backoff = f"\t{-b:.6f}" if order < len(levels) else ""
                    file.write(f"{-6 * a:.6f}\t{' '.join([words[n] for n in row])}{backoff}\n")
        file.write("\n\\end\\\n")


def _open_arpa(path: Path, lexicon: str | None) -> str:
    """Load all that a search needs to score a first word, and describe the cost."""
    tokenizer = Tokenizer.from_symbols(_LETTERS)
    config = DecodeConfig("prefix_beam", lm=str(path), lexicon=lexicon)
    bytes_before = psutil.Process().memory_info().data
    started = time.perf_counter()
    words = LanguageResources(config, tokenizer, TextConfig()).words()
    assert not words.is_by_characters and words.lookahead("A") < 0
    words.score(words.start, next(iter(words.ids)))
    seconds = time.perf_counter() - started
    private_mb = (psutil.Process().memory_info().data - bytes_before) / 1e6
    return f"lexicon={lexicon}: {seconds:.2f} s, {private_mb:.0f} MB of its own"


def reading(args: argparse.Namespace) -> None:
    """Time reading all segments of a long compressed recording, in a random order."""
    logging.disable(logging.WARNING)
    samples, rate = soundfile.read(args.speech, dtype="float32")
    speech = audio.resample(audio.to_mono(samples.T), rate, RATE)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix, rate, channels in _FORMATS:
            path = Path(folder, f"{rate}.{suffix}")
            _write_long_recording(path, speech, rate, channels, args.hours)
            rows.append([suffix, rate, channels, *_time_segments(path, args.hours)])
    header = ["format", "rate", "channels", "preparing", f"{_NUM_SEGMENTS} segments"]
    print(format_table([*header, "once with PyAV (ratio)", "once with libsndfile"], rows))


def _write_long_recording(
    path: Path, speech: np.ndarray, rate: int, channels: int, hours: float
) -> None:
    layout = "mono" if channels == 1 else "stereo"
    options = {"live": "1"} if path.suffix == ".webm" else {}  # no index, as from a browser
    with av.open(str(path), "w", container_options=options) as output:
        stream: Any = output.add_stream(_CODECS[path.suffix], rate, layout=layout)
        stream.bit_rate = 2000 * channels * (rate // 1000)
        for start in range(0, round(hours * 3600) * RATE, RATE):
            second = speech.take(range(start, start + RATE), mode="wrap")
            frame = av.AudioFrame.from_ndarray(second[None], "fltp", "mono")
            frame.rate = RATE
            frame.pts = start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))


def _time_segments(path: Path, hours: float) -> list[str]:
    size = hours * 3600 / _NUM_SEGMENTS
    rows = "".join(f"{path.name},{n * size:.2f},{size:.2f},A\n" for n in range(_NUM_SEGMENTS))
    table = path.with_suffix(".csv")
    table.write_text("path,start,duration,text\n" + rows)
    config = DataConfig(prepared_dir=str(path.parent / "prepared"))
    listing = read_corpus([table], TextConfig(), ReadOptions())
    preparing, manifest = _timed(lambda: prepare_set(config, "all", listing))
    order = random.Random(0).sample(range(_NUM_SEGMENTS), _NUM_SEGMENTS)
    seconds, _ = _timed(lambda: sum(manifest.cut(row).load_audio().size for row in order))

    def decode_with_pyav() -> int:
        with av.open(str(path)) as file:
            return sum(frame.to_ndarray().size for frame in file.decode(audio=0))

    def compare_with(decode: Callable[[], object]) -> str:
        once, _ = _timed(decode)
        return f"{once:.1f} s ({seconds / once:.2f})"

    cells = [f"{preparing:.1f} s", f"{seconds:.1f} s", compare_with(decode_with_pyav), ""]
    if path.suffix == ".mp3":
        cells[-1] = compare_with(lambda: soundfile.read(path, dtype="float32"))
    return cells


def _timed(function: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.components", __doc__)
    commands.add(optimizers)
    add = commands.add(lm).add_argument
    add("--ngrams", type=int, default=20_000_000)
    add("--words", type=int, default=200_000)
    add = commands.add(reading).add_argument
    add("--speech", type=Path, required=True, help="is repeated as needed")
    add("--hours", type=float, default=2.0)
    commands.run()


if __name__ == "__main__":
    main()
