"""What the loss of a rank costs: kill or freeze one of three at random moments, again and again.

One command trains a tiny model, with no checkpoint due, and is never run again. It is compared with
an unbroken run, and its restarts with plain resumes. Exit 1 if a goal is missed.
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import psutil

from asr_core.drill.comparison import compare
from asr_core.drill.jobs import Job, Process, find_ranks, wait_for
from asr_core.system.resources import RECIPES
from asr_core.system.tables import format_table
from benchmarks import synthetic

RANKS = 3
MAX_EXTRA_SECONDS = 10.0  # beyond a plain resume
_PLAIN_RESUMES = 3
_LONGEST_PAUSE_SECONDS = 1.0
_SETTINGS = f"""
    +exp=tiny device=cpu data.train=[train] data.dev=[dev] data.test=[] data.num_workers=1
    model.dim=32 model.heads=2 model.hidden_dim=64 model.layers=1 model.subsampling_channels=4
    train.batch_seconds=12 train.max_steps=100000 train.validate_every_steps=10 optim=madam
    checkpoint.every_minutes=null checkpoint.keep_best=0 checkpoint.every_steps=null
    distributed.nproc={RANKS} distributed.threads=1 distributed.timeout_seconds=5
    distributed.join_seconds=120
"""


def wait_for_updates(job: Job, process: Process, count: int) -> None:
    """Wait for `count` more updates of `job`, and exit if its `process` ends first."""
    goal = len(job.metrics) + count
    wait_for(lambda: len(job.metrics) >= goal, process, 0.02)
    if process.poll() is not None:
        sys.exit(f"The job has ended:\n{job.last_output[-2000:]}")


def strike(job: Job, process: Process, rank: int, number: signal.Signals) -> dict[str, Any]:
    """Send the signal `number` to a `rank` of `job`, and return what that has cost.

    `process` is the job's launcher.
    """
    recoveries = len(job.events("recovered"))
    find_ranks(process)[rank].send_signal(number)
    struck = time.time()
    made = len(job.metrics)
    wait_for(lambda: len(job.events("recovered")) > recoveries, process, 0.02)
    wait_for_updates(job, process, 1)
    # A freeze is noticed only after the timeout, whereas a death is there to be noticed at once.
    noticed = job.events("rank_lost")[-1]["time"] if number == signal.SIGSTOP else struck
    lost = max(0, made - job.events("recovered")[-1]["step"])
    return {"signal": number, "rank": rank, "lost": lost, "seconds": time.time() - noticed}


def run_with_faults(job: Job, faults: list[signal.Signals], rng: Random) -> list[dict[str, Any]]:
    """Start `job` once, send each of `faults` to a rank that `rng` draws, and then stop it."""
    costs = []
    process = job.start()
    for number in faults:
        wait_for_updates(job, process, 3)
        time.sleep(rng.uniform(0, _LONGEST_PAUSE_SECONDS))
        costs.append(strike(job, process, rng.randrange(RANKS), number))
        print(costs[-1], file=sys.stderr)
    wait_for_updates(job, process, 3)
    psutil.Process(process.pid).terminate()
    process.wait()
    return costs


def time_plain_resume(job: Job) -> float:
    """Return the seconds from the command of `job` to its next update."""
    started = time.time()
    process = job.start(f"train.max_steps={len(job.metrics) + 5}")
    wait_for_updates(job, process, 1)
    seconds = time.time() - started
    process.wait()
    return seconds


def main() -> None:
    """Run the faults and the comparisons, and print the table and the goals."""
    parser = argparse.ArgumentParser("python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--freezes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = Random(args.seed)
    faults = [signal.SIGKILL] * args.kills + [signal.SIGSTOP] * args.freezes
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        synthetic.write_part(folder / "train", np.linspace(1, 2, 80))
        synthetic.write_part(folder / "dev", np.linspace(1, 2, 12))
        data = [f"data.corpus_dir={folder}", f"data.prepared_dir={folder / 'prepared'}"]
        script = RECIPES / "librispeech" / "train.py"
        job = Job(script, folder / "struck", [*_SETTINGS.split(), *data])
        unbroken = Job(script, folder / "unbroken", job.overrides)
        try:
            costs = run_with_faults(job, faults, rng)
            steps = len(job.metrics)
            unbroken.run(f"train.max_steps={steps}")
            is_identical = compare(job, unbroken).bit_identical
            plain = statistics.median(time_plain_resume(unbroken) for _ in range(_PLAIN_RESUMES))
        finally:
            job.kill()
            unbroken.kill()
    rows = []
    for number in sorted(set(faults)):
        alike = [each for each in costs if each["signal"] == number]
        seconds = [each["seconds"] for each in alike]
        counts = [len(alike), sum(x["rank"] == 0 for x in alike), sum(x["lost"] for x in alike)]
        rows.append(
            [number.name, *counts, f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}"]
        )
    heading = ["fault", "count", "of rank 0", "updates lost", "median s", "longest s"]
    print(format_table(heading, rows))
    verdict = "bit-identical to" if is_identical else "DIFFERENT from"
    print(f"A plain resume takes {plain:.1f} s. Step {steps} is {verdict} the unbroken run's.")
    is_quick = all(each["seconds"] <= plain + MAX_EXTRA_SECONDS for each in costs)
    sys.exit(not (is_identical and is_quick and all(each["lost"] <= 1 for each in costs)))


if __name__ == "__main__":
    main()
