"""Find out whether this project's promises hold on this machine's GPUs, in under 8 minutes.

It makes its own audio. It needs the GPUs to itself, since one part takes all their memory.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from asr_core import __version__
from asr_core.system import cgroups
from asr_core.system.tables import format_table
from benchmarks.training import format_results

from gpu_fast_parts import FastParts
from gpu_parts import FULL_FLOAT32, Parts, Verdict

# The longest come first.
_FAST_PARTS = ("compile", "fast_cap", "fast_kill", "fast_curve", "transducer", "kernels")
_PLAIN_PARTS = ("tests", "cap", "curves", "kill", "lost_rank", "neighbour", "pruning", "benchmark")
PARTS = (*_FAST_PARTS, *_PLAIN_PARTS)
_RUN_ONCE = ("tests", "kernels", "pruning")
_NEED_A_GPU = ("compile", "kernels")
_NEED_THE_GPU_ALONE = ("neighbour", "pruning", "benchmark")
_MAX_PARALLEL_PARTS = 10
Check = tuple[str, int]  # a part, and its number of ranks


def run_check(parts: Parts, name: str, ranks: int) -> dict[str, Any]:
    """Run the method `name` of `parts` on `ranks` ranks, and return its verdict and its time."""
    started = time.monotonic()
    try:
        verdict: Verdict = getattr(parts, name)(ranks)
    except SystemExit as ending:
        verdict = Verdict(False, str(ending))
    except Exception as error:  # The other parts must still run.
        traceback.print_exc()
        verdict = Verdict(False, f"the check itself has failed: {error!r}")
    seconds = round(time.monotonic() - started, 1)
    print(f"{name} on {ranks}: {'held' if verdict.held else 'FAILED'}", file=sys.stderr)
    return verdict._asdict() | {"seconds": seconds}


def run_checks(
    parts: Parts, checks: list[Check], args: argparse.Namespace, deadline: float
) -> list[dict[str, Any]]:
    """Run the checks, and return a result for each.

    Args:
        parts: The object whose methods they are.
        checks: The parts to run, in order.
        args: The command line, for the device and the number of parts that run at once.
        deadline: The `time.monotonic()` at which all jobs are killed, and what is left has failed.
    """
    alone = [x for x in checks if x[0] in _NEED_THE_GPU_ALONE and args.device == "cuda"]
    stages = [[check for check in checks if check not in alone]]
    stages += [[check] for check in alone]
    results: dict[Check, dict[str, Any]] = {}
    pool = ThreadPoolExecutor(args.jobs)
    try:
        for stage in stages:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                break
            futures = {check: pool.submit(run_check, parts, *check) for check in stage}
            done = wait(futures.values(), seconds_left).done
            results |= {check: x.result() for check, x in futures.items() if x in done}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        parts.spawner.close()
    late = Verdict(False, f"it had not ended after --minutes {args.minutes:g}")._asdict()
    return [{"part": x[0], "ranks": x[1], "seconds": 0, **results.get(x, late)} for x in checks]


def format_report(report: dict[str, Any]) -> str:
    """Return the tables of `report`: the loss curves, the benchmark and the verdicts."""
    checks = report["checks"]
    tables = []
    curves = {
        f"{name} on {check['ranks']}": curve
        for check in checks
        for name, curve in check["figures"].get("curves", {}).items()
    }
    if curves:
        points = enumerate(zip(*curves.values(), strict=True), 1)
        rows = [[number, *(f"{loss:.4f}" for loss in losses)] for number, losses in points]
        tables.append(format_table(["mean loss in stretch", *curves], rows))
    for check in checks:
        results = check["figures"].get("results")
        if results:
            named = [each | {"loop": f"{each['loop']} on {check['ranks']}"} for each in results]
            tables.append(format_results(named, check["figures"]["matmul_peak_gflops"]))
    rows = []
    for check in checks:
        result = "held" if check["held"] else "FAILED"
        seconds = f"{check['seconds']:.0f}"
        rows.append([check["part"], check["ranks"], result, seconds, check["finding"]])
    tables.append(format_table(["part", "ranks", "result", "s", "finding"], rows))
    return "\n\n".join(tables)


def parse_arguments() -> argparse.Namespace:
    """Return the arguments, checked against this machine's GPUs."""
    parser = argparse.ArgumentParser("tools/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the same at a small size")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--ranks", nargs="+", type=int, choices=(1, 2), help="by default both, given two devices")
    add("--recipe", default="librispeech", help="the folder of an edited copy of it, to check that")
    add("--json", type=Path, default=Path("gpu_check.json"))
    add("--minutes", type=float, default=7.5, help="what has not ended by then has failed")
    add("--jobs", type=int, help="parts that run at once")
    args = parser.parse_args()
    devices = torch.cuda.device_count() if args.device == "cuda" else 2
    args.ranks = sorted(set(args.ranks or range(1, min(2, devices) + 1)))
    if args.device == "cpu":
        args.parts = [name for name in args.parts if name not in _NEED_A_GPU]
    if not args.parts:
        parser.error("Those --parts need a GPU.")
    if not devices:
        parser.error(f"torch {torch.__version__} sees no GPU. --device cpu tries the script out.")
    if devices < max(args.ranks):
        parser.error("--ranks 2 needs two GPUs, and torch sees one.")
    if args.ranks == [1]:
        args.parts = [name for name in args.parts if name != "lost_rank"]
    if not args.parts:
        parser.error("The part lost_rank needs two devices.")
    if args.recipe != "librispeech":
        args.recipe = str(Path(args.recipe).expanduser().absolute())
        if not Path(args.recipe, "train.py").is_file():
            parser.error(f"--recipe {args.recipe} has no train.py.")
    if not os.access(args.json.absolute().parent, os.W_OK) or args.json.is_dir():
        parser.error(f"--json {args.json} cannot be written.")
    args.jobs = max(1, args.jobs or min(_MAX_PARALLEL_PARTS, cgroups.usable_cores()))
    return args


def main() -> None:
    """Run the check, write its report, and exit with 1 if any part has failed."""
    started = time.monotonic()
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This leaves no job behind.
    os.environ.update(FULL_FLOAT32)
    names = ["cpu"]
    half = "bf16"
    if args.device == "cuda":
        cards = [torch.cuda.get_device_properties(n) for n in range(max(args.ranks))]
        names = [x.name for x in cards]
        half = "bf16" if min(x.major for x in cards) >= 8 else "fp16"
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    parts = FastParts(folder, args.device, args.recipe, half)
    checks = [(name, ranks) for ranks in args.ranks for name in PARTS if name in args.parts]
    checks = [x for x in checks if x[0] not in _RUN_ONCE or x[1] == args.ranks[0]]
    checks = [x for x in checks if x != ("lost_rank", 1)]
    results = run_checks(parts, checks, args, started + 60 * args.minutes)

    failed = sum(not x["held"] for x in results)
    seconds = round(time.monotonic() - started)
    report = {"held": not failed, "devices": names, "cores": cgroups.usable_cores()}
    report |= {"asr_core": __version__, "torch": torch.__version__, "seconds": seconds}
    report["checks"] = results
    args.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{format_report(report)}\n")
    if 2 not in args.ranks:
        print("Nothing has run on two devices.")
    outcome = f"{failed} of {len(results)} FAILED; their runs are in {folder}"
    print(f"On {' and '.join(names)}, after {seconds} s: {outcome if failed else 'all held'}.")
    print(f"The figures are in {args.json}.")
    if not failed:
        shutil.rmtree(folder)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
