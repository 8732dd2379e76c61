"""Hit a run with kill -9 at random moments, and compare it with an unbroken one, bit for bit."""

import random
import sys
import time
from collections import Counter
from pathlib import Path

from jobs import Job, kill, make_parser, wait_for

MOMENTS = ("in an update", "in a save", "in an update", "at an epoch's end", "in start-up")


def kill_once(job: Job, moment: str, step: int, draw: random.Random) -> bool:
    """Start the job, and kill it at `moment` once it has made `step`; False if it ended first."""
    started, process = time.time(), job.start()

    def is_new(path: Path) -> bool:
        return path.exists() and path.stat().st_mtime > started

    metrics = job.exp_dir / "metrics.jsonl"
    if moment == "in start-up":
        wait_for(lambda: is_new(job.exp_dir / "status.json"), process)
        time.sleep(draw.uniform(0, 2))
    else:
        wait_for(lambda: is_new(metrics) and metrics.read_bytes().count(b"\n") >= step, process)
        if moment == "in a save":
            wait_for(lambda: any(job.exp_dir.glob("checkpoints/.*.partial")), process)
        else:
            time.sleep(draw.uniform(0, job.column("wall_seconds")[-1]))
    alive = process.poll() is None
    kill(process)
    return alive


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    reference, job = Job(arguments, "unbroken").run(), Job(arguments, "killed")
    epochs, draw = reference.column("epoch"), random.Random(arguments.seed)
    ends = [step for step in range(1, len(epochs)) if epochs[step] != epochs[step - 1]]
    if not ends or ends[-1] < arguments.kills:
        sys.exit("The run is too short: it needs some epochs, and more updates than kills.")
    hits: Counter[str] = Counter()
    torn_saves = 0
    for number, step in enumerate(sorted(draw.sample(range(1, ends[-1] + 1), arguments.kills))):
        moment = MOMENTS[number % len(MOMENTS)]
        if moment == "at an epoch's end":
            step = min(end for end in ends if end >= step)
        hits[moment] += kill_once(job, moment, step, draw)
        torn_saves += any(job.exp_dir.glob("checkpoints/.*.partial"))
    job.run()

    same = all(job.column(key) == reference.column(key) for key in ("step", "utterances", "loss"))
    for name in ("model", "optimizer"):
        ours, theirs = job.tensors(name), reference.tensors(name)
        same &= all(ours[key].equal(tensor) for key, tensor in theirs.items())
    print(
        f"{hits.total()} kills ({dict(hits)}), {torn_saves} leaving half a checkpoint; "
        f"{len(job.events('isolated'))} utterances isolated; "
        f"{'bit-identical' if same else 'DIFFERENT'} after {len(epochs)} updates"
    )
    sys.exit(0 if same and hits.total() == arguments.kills else 1)


if __name__ == "__main__":
    main()
