"""Training speed and memory, against ESPnet's conformer and against a bare loop.

It needs `pip install --no-deps espnet typeguard`. The loops take turns, an update at a time.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from asr_core.errors import Ended
from asr_core.tables import format_table

import benchmark_loops as loops

LOOPS = ("ours", "bare", "espnet", "espnet_with_our_allocator")


class Timing(NamedTuple):
    seconds: float
    peak_memory_mb: float
    durations: list[float]  # of the update's utterances


def serve(name: str, setup: loops.Setup, connection: Connection) -> None:
    torch.set_num_threads(setup.threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which `os._exit` would leak
    loop = getattr(loops, name)(setup)
    while connection.recv():
        started = time.perf_counter()
        update = next(loop)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if setup.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved() / 2**20
        seconds = time.perf_counter() - started
        connection.send(Timing(seconds, peak, [item.seconds for item in update.items]))
    os._exit(0)  # without the trainer's last validation and checkpoint


def take_turns(setup: loops.Setup, names: list[str], updates: int) -> dict[str, list[Timing]]:
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for name in names:
        pipes[name], theirs = context.Pipe()
        workers.append(context.Process(target=serve, args=(name, setup, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    for number in range(updates):
        for name in names[:: -1 if number % 2 else 1]:
            pipes[name].send(True)
            try:
                timings[name].append(pipes[name].recv())
            except (EOFError, ConnectionError):
                sys.exit(f"The loop `{name}` has died.")
        print(number + 1, *(f"{x}: {timings[x][-1].seconds:.2f} s" for x in names), file=sys.stderr)
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    return timings


def matmul_peak(device: str) -> float:
    """The most floating-point operations a second that a large product reaches."""
    size, best = 8192 if device == "cuda" else 1536, 0.0
    x, result = (torch.randn(size, size, device=device) for _ in range(2))
    for _ in range(20):
        started = time.perf_counter()
        float(torch.mm(x, x, out=result)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def operations(seconds: float) -> float:
    """Those that one utterance's products need, forward and back, without any padding."""
    dim, hidden, channels = (loops.MODEL[x] for x in ("dim", "hidden_dim", "subsampling_channels"))
    frames = 25 * seconds
    subsampling = channels * (2 * 39 * 9 + 19 * (9 * channels + dim))
    block = dim * (4 * hidden + 7 * dim + loops.MODEL["kernel_size"] + 3 * frames)
    return 6 * frames * (subsampling + loops.MODEL["layers"] * block + dim * loops.CLASSES)


def summarise(timings: list[Timing], warm_up: int, peak: float) -> dict[str, float]:
    seconds = sum(each.seconds for each in timings[warm_up:])
    durations = [duration for each in timings[warm_up:] for duration in each.durations]
    return {
        "audio_seconds_per_second": sum(durations) / seconds,
        "peak_memory_mb": max(each.peak_memory_mb for each in timings),
        "share_of_matmul_peak": sum(map(operations, durations)) / seconds / peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus-dir", type=Path, default=Path("data/LibriSpeech"))
    parser.add_argument("--part", default="train-clean-5")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-seconds", type=float, default=100)
    parser.add_argument("--micro-batch-seconds", type=float, help="for ours; ESPnet has none")
    parser.add_argument("--warm-up", type=int, default=1, help="updates that are not timed")
    parser.add_argument("--updates", type=int, default=6, help="those that are")
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--json", type=Path, help="write the figures there too")
    given = parser.parse_args()
    if given.warm_up < 1 or given.updates < 1:
        parser.error("--warm-up and --updates must be 1 or more.")
    if "espnet" in "".join(given.loops) and not importlib.util.find_spec("espnet2"):
        parser.error("ESPnet is missing: pip install --no-deps espnet typeguard")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    torch.set_num_threads(given.threads)
    with tempfile.TemporaryDirectory() as folder:
        options = given.part, given.device, given.threads, given.batch_seconds
        setup = loops.Setup(
            given.corpus_dir.absolute(), *options, given.micro_batch_seconds, Path(folder)
        )
        try:
            setup.data()
        except Ended as ending:
            parser.error(str(ending).replace("data.corpus_dir", "--corpus-dir"))
        timings = take_turns(setup, given.loops, given.warm_up + given.updates)
    peak = matmul_peak(given.device)
    results = {name: summarise(each, given.warm_up, peak) for name, each in timings.items()}
    rows = [
        (name, f"{speed:.2f}", f"{memory:.0f}", f"{share:.0%}")
        for name, (speed, memory, share) in ((k, v.values()) for k, v in results.items())
    ]
    header = "loop", "audio s/s", "peak MB", f"share of {peak / 1e9:.0f} GFLOP/s"
    print(format_table(header, rows))
    if given.json:
        given.json.write_text(json.dumps(results | {"matmul_peak_gflops": peak / 1e9}, indent=2))


if __name__ == "__main__":
    main()
