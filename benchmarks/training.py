"""Training speed and memory through the real trainer, from files, and where its time goes.

The loop `ours` takes the plain path, and `accelerated` the other. Beside them run a bare loop, and
ESPnet's conformer after `pip install --no-deps espnet typeguard`. On a CPU the loops take turns, an
update at a time. On a GPU each runs alone, without a pause.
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
from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.group import Group
from asr_core.errors import Ended
from asr_core.optim import precision
from asr_core.records.curves import PARTS
from asr_core.records.journal import METRICS, read_records
from asr_core.system import processes
from asr_core.system.tables import format_table
from benchmarks import loops, synthetic

LOOPS = ("ours", "accelerated", "bare", "espnet", "espnet_with_our_allocator")
TRAINERS = LOOPS[:2]
# The full model on one H100 or H200 must reach (audio s/s, GB at most), by seconds in an update.
TARGETS = {
    "ours": {1400: (4500, 36), 175: (900, 36)},
    "accelerated": {1400: (10_000, 36), 175: (4500, 8)},
}
_MADE_UP_UPDATES = 60
_MADE_UP_FILES = 300


class Timing(NamedTuple):
    """The wall time and the peak memory of one update."""

    seconds: float
    peak_memory_mb: float
    durations: list[float]  # of the update's utterances


def serve(
    name: str, setup: loops.Setup, environment: dict[str, str], connection: Connection
) -> None:
    """Run one rank of a loop, making an update for each request.

    Args:
        name: The loop, one of `LOOPS`.
        setup: Its settings.
        environment: The variables that give this process its rank.
        connection: Receives the requests, and sends back the peak MB and the utterances' durations.
    """
    processes.die_with_parent(os.getppid())
    os.environ.update(environment)
    torch.set_num_threads(setup.threads)
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a kill would leak.
    loop = getattr(loops, name)(setup)
    while connection.recv():
        update = next(loop)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if setup.device == "cuda":
            peak = torch.cuda.max_memory_reserved() / 2**20
        connection.send((peak, [item.seconds for item in update.items]))


class LoopRunner:
    """The processes of one loop, which make an update when they are asked to."""

    def __init__(self, name: str, setup: loops.Setup, ranks: int) -> None:
        self.name = name
        self._pipes = []
        self._processes = []
        context = multiprocessing.get_context("spawn")
        size = str(ranks)
        for rank in range(ranks):
            environment = {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            environment |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            environment[rendezvous.STORE_FILE] = f"{setup.exp_dir(name)}.store"
            pipe, child_pipe = context.Pipe()
            arguments = name, setup, environment if ranks > 1 else {}, child_pipe
            self._pipes.append(pipe)
            self._processes.append(context.Process(target=serve, args=arguments))
            self._processes[-1].start()
            child_pipe.close()

    def update(self) -> Timing:
        """Make one update on all ranks, and time it."""
        started = time.perf_counter()
        try:
            for pipe in self._pipes:
                pipe.send(True)
            peaks, durations = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        except (EOFError, ConnectionError):
            sys.exit(f"The loop `{self.name}` has died.")
        return Timing(time.perf_counter() - started, max(peaks), durations[0])

    def close(self) -> None:
        """Kill the processes."""
        for process in self._processes:  # A kill skips the last validation and checkpoint.
            process.kill()
            process.join()


def take_turns(
    runners: list[LoopRunner], updates: int, max_seconds: float
) -> dict[str, list[Timing]]:
    """Time `updates` of each of `runners` in alternating order, or fewer after `max_seconds`."""
    timings: dict[str, list[Timing]] = {each.name: [] for each in runners}
    deadline = time.monotonic() + max_seconds
    for number in tqdm(range(updates), ", ".join(timings), leave=False, disable=None):
        for each in reversed(runners) if number % 2 else runners:
            timings[each.name].append(each.update())
        if time.monotonic() > deadline:
            break
    return timings


def compare_loops(
    setup: loops.Setup, names: list[str], args: argparse.Namespace
) -> list[dict[str, Any]]:
    """Warm up and time the loops `names` on `setup`, for as long as `args` says."""
    runners = [LoopRunner(name, setup, args.ranks) for name in names]
    try:
        first = take_turns(runners, 1, math.inf)  # This includes the start-up.
        warm_up = take_turns(runners, args.warm_up - 1, args.most_seconds / 2)
        timed = take_turns(runners, args.updates, args.most_seconds)
    finally:
        for each in runners:
            each.close()
    return [summarise(name, setup, first[name] + warm_up[name], timed[name]) for name in names]


def summarise(
    name: str, setup: loops.Setup, warm_up: list[Timing], timed: list[Timing]
) -> dict[str, Any]:
    """Return one loop's figures.

    Args:
        name: The loop.
        setup: Its settings.
        warm_up: The first updates, which count only for the start-up time and the memory.
        timed: The updates that count for the speed.
    """
    seconds = sum(each.seconds for each in timed)
    sizes = setup.config()
    durations = [duration for each in timed for duration in each.durations]
    result = {
        "loop": name,
        "batch_seconds": setup.batch_seconds,
        "start_seconds": warm_up[0].seconds,
        "updates": len(timed),
        "seconds_by_update": [round(each.seconds, 4) for each in timed],
        "audio_seconds_per_second": sum(durations) / seconds,
        "peak_memory_mb": max(each.peak_memory_mb for each in warm_up + timed),
        "encoder_gflops": sum(encoder_flops(sizes, each) for each in durations) / seconds / 1e9,
    }
    if name in TRAINERS:
        lines = list(read_records(setup.exp_dir(name) / METRICS))
        if name == "accelerated" and not all(line["accelerated"] for line in lines):
            sys.exit("The loop `accelerated` has had to take the plain path.")
        if setup.device == "cuda":  # The trainer resets the allocator's peak at each update.
            result["peak_memory_mb"] = max(line["peak_memory_mb"] for line in lines)
        sums = {part: sum(x[f"{part}_seconds"] for x in lines[len(warm_up) :]) for part in PARTS}
        sums["host"] += seconds - sum(sums.values())  # the time between updates
        result["milliseconds"] = {part: 1000 * sums[part] / len(timed) for part in PARTS}
    return result


def encoder_flops(cfg: Any, seconds: float) -> float:
    """Count the encoder's matmul FLOPs, forward and backward, for `seconds` of audio and `cfg`."""
    model = cfg.model
    frames = 25 * seconds
    dim = model.dim
    channels = model.subsampling_channels
    subsampling = channels * (2 * 39 * 9 + 19 * (9 * channels + dim))
    block = dim * (4 * model.hidden_dim + 7 * dim + model.kernel_size + 3 * frames)
    return 6 * frames * (subsampling + model.layers * block + dim * cfg.tokenizer.vocab_size)


def measure_matmul_peak(setup: loops.Setup) -> float:
    """Return the best GFLOP/s of a large matrix product, in the device and precision of `setup`."""
    group = Group(DistributedConfig(), setup.device)
    dtype = torch.float32
    if precision.for_training(setup.precision, None, group) == "bf16":
        dtype = torch.bfloat16
    size = 8192 if setup.device == "cuda" else 1536
    best = 0.0
    x, result = (torch.randn(size, size, device=setup.device, dtype=dtype) for _ in range(2))
    for _ in range(20):
        started = time.perf_counter()
        float(torch.mm(x, x, out=result)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best / 1e9


def missed_targets(result: dict[str, Any]) -> list[str]:
    """List the targets that a `result` of the full model on one H100 or H200 misses."""
    loop = result["loop"]
    seconds = result["batch_seconds"]
    found = []
    speed, gigabytes = TARGETS.get(loop, {}).get(seconds, (0, math.inf))
    if result["audio_seconds_per_second"] < speed:
        found.append(f"{speed} audio s/s")
    if result["peak_memory_mb"] * 2**20 > gigabytes * 1e9:
        found.append(f"{gigabytes} GB")
    return [f"{target} for {loop} at {seconds:g} s" for target in found]


def format_results(results: list[dict[str, Any]], peak: float) -> str:
    """Return `results` as a table, with `peak` as the device's best GFLOP/s."""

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
    """Return the parser, and the arguments with the defaults that depend on the device."""
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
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
    first = parser.parse_args()
    if first.device == "cuda":
        parser.set_defaults(warm_up=15, updates=40)  # This outlasts the workers' head start.
        if first.model == "full":
            parser.set_defaults(batch_seconds=list(TARGETS["ours"]))
    args = parser.parse_args()
    has_espnet = importlib.util.find_spec("espnet2") is not None
    if not args.loops:
        args.loops = ["ours"] if args.device == "cpu" else list(TRAINERS)
        if args.ranks == 1:
            args.loops.append("bare")
            if has_espnet:
                args.loops += ["espnet", "espnet_with_our_allocator"]
    if min(args.warm_up, args.updates, args.ranks) < 1:
        parser.error("--warm-up, --updates and --ranks must be 1 or more.")
    if args.ranks > 1 and not set(args.loops) <= set(TRAINERS):
        parser.error("Only --loops ours and accelerated can run on several ranks.")
    if "espnet" in "".join(args.loops) and not has_espnet:
        parser.error("ESPnet is missing: pip install --no-deps espnet typeguard")
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"torch sees {torch.cuda.device_count()} GPUs, and needs {args.ranks}.")
    return parser, args


def main() -> None:
    """Run the benchmark, and print its table."""
    parser, args = parse_arguments()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus_dir = args.corpus_dir.absolute()
        results = []
        if args.made_up:
            count = math.ceil(_MADE_UP_UPDATES * max(args.batch_seconds) / 12)
            corpus_dir = folder
            num_files = min(_MADE_UP_FILES, count // 4)
            synthetic.write_part(folder / args.part, synthetic.draw_durations(count), num_files)
        setup = loops.Setup(
            model=args.model,
            corpus_dir=corpus_dir,
            part=args.part,
            device=args.device,
            precision=args.precision,
            threads=args.threads,
            workers=args.workers,
            batch_seconds=1,
            micro_batch_seconds=args.micro_batch_seconds,
            folder=folder,
        )
        try:
            setup.data()
        except Ended as ending:
            parser.error(str(ending).replace("data.corpus_dir", "--corpus-dir"))
        groups = [args.loops] if args.device == "cpu" else [[each] for each in args.loops]
        for seconds in dict.fromkeys(args.batch_seconds):
            for names in groups:
                results += compare_loops(replace(setup, batch_seconds=seconds), list(names), args)
    torch.set_num_threads(args.threads)
    peak = measure_matmul_peak(setup)
    for each in results:
        each["share_of_matmul_peak"] = each["encoder_gflops"] / args.ranks / peak
    print(format_results(results, peak))
    device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
    figures: dict[str, Any] = {"device": device, "model": args.model, "results": results}
    figures |= {each["loop"]: each for each in reversed(results)}  # at the first size, by name
    figures["matmul_peak_gflops"] = peak
    if args.model == "full" and args.ranks == 1 and any(x in device for x in ("H100", "H200")):
        figures["missed"] = [x for each in results for x in missed_targets(each)]
        print(f"Targets missed: {'; '.join(figures['missed']) or 'none'}.")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
