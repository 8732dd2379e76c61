"""Training speed on a CPU with the default threads and with others, also on a busy machine."""

import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from asr_core.drill.jobs import wait_for

import jobs

_WARM_UP_UPDATES = 5
# Each has its environment and its overrides.
_SETTINGS: dict[str, tuple[dict[str, str], list[str]]] = {
    "default": ({}, []),
    "one thread": ({}, ["distributed.threads=1"]),
    "passive": ({"OMP_WAIT_POLICY": "passive"}, []),
}


def audio_seconds_per_second(job: jobs.Job, environment: dict[str, str], updates: int) -> float:
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    process = job.start()
    wait_for(lambda: len(job.column("step")) >= updates, process, 1.0)
    job.kill()
    timed = slice(_WARM_UP_UPDATES, updates)
    return float(sum(job.column("audio_seconds")[timed]) / sum(job.column("wall_seconds")[timed]))


def main() -> None:
    parser = jobs.make_parser(__doc__)
    parser.add_argument("--busy", type=int, default=0, help="processes that only burn a core")
    parser.add_argument("--updates", type=int, default=105)
    parser.add_argument("--rounds", type=int, default=3, help="the settings take turns")
    arguments = parser.parse_args()
    speeds: dict[str, list[float]] = defaultdict(list)
    try:
        for _ in range(arguments.busy):
            jobs.start([sys.executable, "-c", "while True: pass"], Path(os.devnull))
        for turn in range(arguments.rounds):
            for number, (name, (environment, overrides)) in enumerate(_SETTINGS.items()):
                job = jobs.Job(arguments, f"{turn}-{number}", "device=cpu", *overrides)
                speeds[name].append(audio_seconds_per_second(job, environment, arguments.updates))
    finally:
        jobs.kill_all()
    for name, each in speeds.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"{name}: {statistics.median(each):.1f} audio s/s ({spread})")


if __name__ == "__main__":
    main()
