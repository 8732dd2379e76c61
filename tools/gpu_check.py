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

import benchmark
import jobs
from gpu_fast_parts import FastParts
from gpu_parts import FULL_FLOAT32, Parts, Verdict

# The longest come first.
_FAST_PARTS = ("compile", "fast_cap", "fast_kill", "fast_curve", "transducer", "kernels")
PARTS = (*_FAST_PARTS, "tests", "cap", "curves", "kill", "neighbour", "pruning", "benchmark")
_ONCE, _NEED_A_GPU = ("tests", "kernels", "pruning"), ("compile", "kernels")
_NEED_THE_GPU_ALONE = ("neighbour", "pruning", "benchmark")
_MOST_AT_ONCE = 10
Check = tuple[str, int]  # a part, and its number of ranks


def run_check(parts: Parts, name: str, ranks: int) -> dict[str, Any]:
    started = time.monotonic()
    try:
        verdict: Verdict = getattr(parts, name)(ranks)
    except SystemExit as ending:
        verdict = Verdict(False, str(ending))
    except Exception as error:  # the other parts still have something to tell
        traceback.print_exc()
        verdict = Verdict(False, f"the check itself has failed: {error!r}")
    seconds = round(time.monotonic() - started, 1)
    print(f"{name} on {ranks}: {'held' if verdict.held else 'FAILED'}", file=sys.stderr)
    return verdict._asdict() | {"seconds": seconds}


def run_checks(
    parts: Parts, checks: list[Check], given: argparse.Namespace, deadline: float
) -> list[dict[str, Any]]:
    """At the deadline all that is running is killed, and all that is left counts as failed."""
    alone = [x for x in checks if x[0] in _NEED_THE_GPU_ALONE and given.device == "cuda"]
    results: dict[Check, dict[str, Any]] = {}
    pool = ThreadPoolExecutor(given.jobs)
    try:
        for stage in ([x for x in checks if x not in alone], *([x] for x in alone)):
            if (left := deadline - time.monotonic()) > 0:
                started = {check: pool.submit(run_check, parts, *check) for check in stage}
                done = wait(started.values(), left).done
                results |= {check: x.result() for check, x in started.items() if x in done}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        jobs.kill_all()
    late = Verdict(False, f"it had not ended after --minutes {given.minutes:g}")._asdict()
    return [{"part": x[0], "ranks": x[1], "seconds": 0, **results.get(x, late)} for x in checks]


def describe(report: dict[str, Any]) -> str:
    checks, tables = report["checks"], []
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
        if results := check["figures"].get("results"):
            named = [each | {"loop": f"{each['loop']} on {check['ranks']}"} for each in results]
            tables.append(benchmark.table(named, check["figures"]["matmul_peak_gflops"]))
    rows = [
        [
            x["part"],
            x["ranks"],
            "held" if x["held"] else "FAILED",
            f"{x['seconds']:.0f}",
            x["finding"],
        ]
        for x in checks
    ]
    tables.append(format_table(["part", "ranks", "result", "s", "finding"], rows))
    return "\n\n".join(tables)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the same at a small size")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--ranks", nargs="+", type=int, choices=(1, 2), help="by default both, given two devices")
    add("--recipe", default="librispeech", help="the folder of an edited copy of it, to check that")
    add("--json", type=Path, default=Path("gpu_check.json"))
    add("--minutes", type=float, default=7.5, help="what has not ended by then has failed")
    add("--jobs", type=int, help="parts that run at once")
    given = parser.parse_args()
    devices = torch.cuda.device_count() if given.device == "cuda" else 2
    given.ranks = sorted(set(given.ranks or range(1, min(2, devices) + 1)))
    if given.device == "cpu":
        given.parts = [name for name in given.parts if name not in _NEED_A_GPU]
    if not given.parts:
        parser.error("Those --parts need a GPU.")
    if not devices:
        parser.error(f"torch {torch.__version__} sees no GPU. --device cpu tries the script out.")
    if devices < max(given.ranks):
        parser.error("--ranks 2 needs two GPUs, and torch sees one.")
    if given.recipe != "librispeech":
        given.recipe = str(Path(given.recipe).expanduser().absolute())
        if not Path(given.recipe, "train.py").is_file():
            parser.error(f"--recipe {given.recipe} has no train.py.")
    if not os.access(given.json.absolute().parent, os.W_OK) or given.json.is_dir():
        parser.error(f"--json {given.json} cannot be written.")
    given.jobs = max(1, given.jobs or min(_MOST_AT_ONCE, cgroups.usable_cores()))
    return given


def main() -> None:
    started, given = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no job is left behind
    os.environ.update(FULL_FLOAT32)
    names, half = ["cpu"], "bf16"
    if given.device == "cuda":
        cards = [torch.cuda.get_device_properties(n) for n in range(max(given.ranks))]
        names = [x.name for x in cards]
        half = "bf16" if min(x.major for x in cards) >= 8 else "fp16"
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    parts = FastParts(folder, given.device, given.recipe, half)
    checks = [(name, ranks) for ranks in given.ranks for name in PARTS if name in given.parts]
    checks = [x for x in checks if x[0] not in _ONCE or x[1] == given.ranks[0]]
    results = run_checks(parts, checks, given, started + 60 * given.minutes)

    failed, seconds = sum(not x["held"] for x in results), round(time.monotonic() - started)
    report = {"held": not failed, "devices": names, "cores": cgroups.usable_cores()}
    report |= {"asr_core": __version__, "torch": torch.__version__, "seconds": seconds}
    report["checks"] = results
    given.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{describe(report)}\n")
    if 2 not in given.ranks:
        print("Nothing has run on two devices.")
    outcome = f"{failed} of {len(results)} FAILED; their runs are in {folder}"
    print(f"On {' and '.join(names)}, after {seconds} s: {outcome if failed else 'all held'}.")
    print(f"The figures are in {given.json}.")
    if not failed:
        shutil.rmtree(folder)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
