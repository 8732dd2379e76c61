"""Training speed and memory through the real trainer, from files, and where its time goes.

`ours` takes the plain path, and `accelerated` the other.
Beside them run a bare loop, and ESPnet's conformer after `pip install --no-deps espnet typeguard`.
On a CPU the loops take turns, an update at a time. On a GPU each runs alone, without a pause.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from asr_core.distributed import rendezvous
from asr_core.distributed.group import DistributedConfig, Group
from asr_core.errors import Ended
from asr_core.optim import precision
from asr_core.records.journal import METRICS, read_records
from asr_core.records.timing import PARTS
from asr_core.system import processes
from asr_core.system.tables import format_table

import benchmark_loops as loops
import made_up

LOOPS = ("ours", "accelerated", "bare", "espnet", "espnet_with_our_allocator")
TRAINERS = LOOPS[:2]
# For the full model on one H100 or H200, by the seconds in an update: audio s/s, and GB at most.
TARGETS = {
    "ours": {1400: (4500, 36), 175: (900, 36)},
    "accelerated": {1400: (10_000, 36), 175: (4500, 8)},
}
_MADE_UP_UPDATES, _MADE_UP_RECORDINGS = 60, 300


class Timing(NamedTuple):
    seconds: float
    peak_memory_mb: float
    durations: list[float]  # of the update's utterances


def serve(name: str, setup: loops.Setup, ranks: dict[str, str], connection: Connection) -> None:
    processes.die_with_parent(os.getppid())
    os.environ.update(ranks)
    torch.set_num_threads(setup.threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which being killed would leak
    loop = getattr(loops, name)(setup)
    while connection.recv():
        update = next(loop)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if setup.device == "cuda":
            peak = torch.cuda.max_memory_reserved() / 2**20
        connection.send((peak, [item.seconds for item in update.items]))


class Contestant:
    """A loop's processes, which make an update when they are asked to."""

    def __init__(self, name: str, setup: loops.Setup, ranks: int) -> None:
        self.name, self._pipes, self._processes = name, [], []
        context, size = multiprocessing.get_context("spawn"), str(ranks)
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            place |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            place[rendezvous.STORE_FILE] = f"{setup.exp_dir(name)}.store"
            ours, theirs = context.Pipe()
            arguments = name, setup, place if ranks > 1 else {}, theirs
            self._pipes.append(ours)
            self._processes.append(context.Process(target=serve, args=arguments))
            self._processes[-1].start()
            theirs.close()

    def update(self) -> Timing:
        started = time.perf_counter()
        try:
            for pipe in self._pipes:
                pipe.send(True)
            peaks, durations = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        except (EOFError, ConnectionError):
            sys.exit(f"The loop `{self.name}` has died.")
        return Timing(time.perf_counter() - started, max(peaks), durations[0])

    def close(self) -> None:
        for process in self._processes:  # without the trainer's last validation and checkpoint
            process.kill()
            process.join()


def take_turns(
    contestants: list[Contestant], updates: int, most_seconds: float
) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {each.name: [] for each in contestants}
    deadline = time.monotonic() + most_seconds
    for number in tqdm(range(updates), ", ".join(timings), leave=False, disable=None):
        for each in contestants[:: -1 if number % 2 else 1]:
            timings[each.name].append(each.update())
        if time.monotonic() > deadline:
            break
    return timings


def race(setup: loops.Setup, names: list[str], given: argparse.Namespace) -> list[dict[str, Any]]:
    contestants = [Contestant(name, setup, given.ranks) for name in names]
    try:
        first = take_turns(contestants, 1, math.inf)  # with all of the start
        warm_up = take_turns(contestants, given.warm_up - 1, given.most_seconds / 2)
        timed = take_turns(contestants, given.updates, given.most_seconds)
    finally:
        for each in contestants:
            each.close()
    return [summarise(name, setup, first[name] + warm_up[name], timed[name]) for name in names]


def summarise(
    name: str, setup: loops.Setup, warm_up: list[Timing], timed: list[Timing]
) -> dict[str, Any]:
    seconds, sizes = sum(each.seconds for each in timed), setup.config()
    durations = [duration for each in timed for duration in each.durations]
    result = {
        "loop": name,
        "batch_seconds": setup.batch_seconds,
        "start_seconds": warm_up[0].seconds,
        "updates": len(timed),
        "seconds_by_update": [round(each.seconds, 4) for each in timed],
        "audio_seconds_per_second": sum(durations) / seconds,
        "peak_memory_mb": max(each.peak_memory_mb for each in warm_up + timed),
        "encoder_gflops": sum(operations(sizes, each) for each in durations) / seconds / 1e9,
    }
    if name in TRAINERS:
        lines = list(read_records(setup.exp_dir(name) / METRICS))
        if name == "accelerated" and not all(line["accelerated"] for line in lines):
            sys.exit("The loop `accelerated` has had to take the plain path.")
        if setup.device == "cuda":  # the trainer resets the allocator's peak at each update
            result["peak_memory_mb"] = max(line["peak_memory_mb"] for line in lines)
        sums = {part: sum(x[f"{part}_seconds"] for x in lines[len(warm_up) :]) for part in PARTS}
        sums["host"] += seconds - sum(sums.values())  # what happens between two updates
        result["milliseconds"] = {part: 1000 * sums[part] / len(timed) for part in PARTS}
    return result


def operations(cfg: Any, seconds: float) -> float:
    """Those that the products of one utterance's encoder need, forward and back, unpadded."""
    model, frames = cfg.model, 25 * seconds
    dim, channels = model.dim, model.subsampling_channels
    subsampling = channels * (2 * 39 * 9 + 19 * (9 * channels + dim))
    block = dim * (4 * model.hidden_dim + 7 * dim + model.kernel_size + 3 * frames)
    return 6 * frames * (subsampling + model.layers * block + dim * cfg.tokenizer.vocab_size)


def matmul_peak(setup: loops.Setup) -> float:
    """The most GFLOP/s that a large product reaches."""
    group = Group(DistributedConfig(), setup.device)
    dtype = torch.float32
    if precision.for_training(setup.precision, None, group) == "bf16":
        dtype = torch.bfloat16
    size, best = 8192 if setup.device == "cuda" else 1536, 0.0
    x, result = (torch.randn(size, size, device=setup.device, dtype=dtype) for _ in range(2))
    for _ in range(20):
        started = time.perf_counter()
        float(torch.mm(x, x, out=result)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best / 1e9


def misses(result: dict[str, Any]) -> list[str]:
    """How a result of the full model on one H100 or H200 falls short of the targets."""
    loop, seconds, found = result["loop"], result["batch_seconds"], []
    speed, gigabytes = TARGETS.get(loop, {}).get(seconds, (0, math.inf))
    if result["audio_seconds_per_second"] < speed:
        found.append(f"{speed} audio s/s")
    if result["peak_memory_mb"] * 2**20 > gigabytes * 1e9:
        found.append(f"{gigabytes} GB")
    return [f"{target} for {loop} at {seconds:g} s" for target in found]


def table(results: list[dict[str, Any]], peak: float) -> str:
    def row(result: dict[str, Any]) -> list[str]:
        parts = result.get("milliseconds")
        return [
            result["loop"],
            f"{result['batch_seconds']:g}",
            f"{result['audio_seconds_per_second']:.1f}",
            f"{result['peak_memory_mb']:.0f}",
            f"{result['start_seconds']:.0f}",
            f"{result['share_of_matmul_peak']:.0%}",
            *(f"{parts[part]:.1f}" if parts else "" for part in PARTS),
        ]

    header = "loop", "s an update", "audio s/s", "peak MB", "start s", f"of {peak:.0f} GFLOP/s"
    return format_table([*header, *(f"{part} ms" for part in PARTS)], map(row, results))


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--corpus-dir", type=Path, default=Path("data/LibriSpeech"))
    add("--part", default="train-clean-5")
    add("--made-up", action="store_true", help="in place of a corpus, FLAC files of tones")
    add("--model", choices=loops.MODELS, default="small", help="full is +exp=conformer")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    add("--ranks", type=int, default=1, help="more than 1 is for ours and accelerated")
    add("--threads", type=int, default=1)
    add("--workers", type=int, help="as data.num_workers")
    add("--batch-seconds", type=float, nargs="+", help="100; for the full model on a GPU 1400 175")
    add("--micro-batch-seconds", type=float, help="for ours; ESPnet has none")
    add("--warm-up", type=int, help="updates that are not timed: 1 on a CPU, 15 on a GPU")
    add("--updates", type=int, help="those that are: 6 on a CPU, 40 on a GPU")
    add("--most-seconds", type=float, default=math.inf, help="time fewer if they take longer")
    add("--loops", nargs="+", choices=LOOPS, help="by default all; accelerated only on a GPU")
    add("--json", type=Path, help="write the figures there too")
    parser.set_defaults(batch_seconds=[100], warm_up=1, updates=6)
    if (first := parser.parse_args()).device == "cuda":
        parser.set_defaults(warm_up=15, updates=40)  # that outlasts the workers' head start
        if first.model == "full":
            parser.set_defaults(batch_seconds=list(TARGETS["ours"]))
    given = parser.parse_args()
    has_espnet = importlib.util.find_spec("espnet2") is not None
    can_run = LOOPS[: 2 if given.ranks > 1 else 5 if has_espnet else 3]
    given.loops = given.loops or [x for x in can_run if x != "accelerated" or given.device != "cpu"]
    if min(given.warm_up, given.updates, given.ranks) < 1:
        parser.error("--warm-up, --updates and --ranks must be 1 or more.")
    if given.ranks > 1 and not set(given.loops) <= set(TRAINERS):
        parser.error("Only --loops ours and accelerated can run on several ranks.")
    if "espnet" in "".join(given.loops) and not has_espnet:
        parser.error("ESPnet is missing: pip install --no-deps espnet typeguard")
    if given.device == "cuda" and torch.cuda.device_count() < given.ranks:
        parser.error(f"torch sees {torch.cuda.device_count()} GPUs, and needs {given.ranks}.")
    return parser, given


def main() -> None:
    parser, given = parse_arguments()
    with tempfile.TemporaryDirectory() as name:
        folder, corpus_dir, results = Path(name), given.corpus_dir.absolute(), []
        if given.made_up:
            count = math.ceil(_MADE_UP_UPDATES * max(given.batch_seconds) / 12)
            corpus_dir, recordings = folder, min(_MADE_UP_RECORDINGS, count // 4)
            made_up.write_part(folder / given.part, made_up.realistic_seconds(count), recordings)
        options = given.part, given.device, given.precision, given.threads, given.workers
        setup = loops.Setup(given.model, corpus_dir, *options, 1, given.micro_batch_seconds, folder)
        try:
            setup.data()
        except Ended as ending:
            parser.error(str(ending).replace("data.corpus_dir", "--corpus-dir"))
        heats = [given.loops] if given.device == "cpu" else [[each] for each in given.loops]
        for seconds in dict.fromkeys(given.batch_seconds):
            for names in heats:
                results += race(replace(setup, batch_seconds=seconds), list(names), given)
    torch.set_num_threads(given.threads)
    peak = matmul_peak(setup)
    for each in results:
        each["share_of_matmul_peak"] = each["encoder_gflops"] / given.ranks / peak
    print(table(results, peak))
    device = torch.cuda.get_device_name() if given.device == "cuda" else "cpu"
    figures: dict[str, Any] = {"device": device, "model": given.model, "results": results}
    figures |= {each["loop"]: each for each in reversed(results)}  # at the first size, by name
    figures["matmul_peak_gflops"] = peak
    if given.model == "full" and given.ranks == 1 and any(x in device for x in ("H100", "H200")):
        figures["missed"] = [x for each in results for x in misses(each)]
        print(f"Targets missed: {'; '.join(figures['missed']) or 'none'}.")
    if given.json:
        given.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
