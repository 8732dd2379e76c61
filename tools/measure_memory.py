"""Measure a run's memory over time or, with --resume, a resume's peak against a fresh run's."""

import re
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from asr_core.drill.jobs import Process

from jobs import Job, make_parser

_MB = 1 << 20


def family(process: Process) -> list[psutil.Process]:
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def over_time(job: Job) -> None:
    """The proportional set size of the whole process tree, so shared pages count once."""
    process, samples = job.start(), []
    while process.poll() is None:
        time.sleep(1)
        with suppress(psutil.Error, OSError):
            step = (job.exp_dir / "metrics.jsonl").read_bytes().count(b"\n")
            samples.append((step, sum(p.memory_full_info().pss for p in family(process)) / _MB))
    last = len(job.column("step"))
    for tenth in range(10):
        first, end = last * tenth // 10, last * (tenth + 1) // 10
        if sizes := [size for step, size in samples if first < step < end]:
            median = statistics.median(sizes)
            print(f"updates {first}-{end}: a median of {median:.0f} MB, at most {max(sizes):.0f}")
    retried = sum(retries > 0 for retries in job.column("oom_retries")[20:])
    print(f"exit {process.wait()}; {retried} of the {last - 20} updates after the 20th retried")


def peak_mb(job: Job, *overrides: str) -> float:
    """The highest resident peak of any process in the job, from the kernel's own record."""
    process, peak = job.start(*overrides), 0.0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for member in family(process):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peak = max(
                    [peak, *(int(kb) / 1024 for kb in re.findall(r"VmHWM:\s+(\d+)", status))]
                )
        time.sleep(0.1)
    if process.wait():
        raise SystemExit(f"The job has failed: see {job.output}")
    return peak


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--resume", type=int, metavar="STEP", help="resume after this step")
    arguments = parser.parse_args()
    job = Job(arguments, "fresh")
    if not arguments.resume:
        return over_time(job)
    fresh = peak_mb(job)
    stopped = Job(arguments, "resumed").run(f"train.max_steps={arguments.resume}")
    resumed = peak_mb(stopped, f"train.max_steps={job.column('step')[-1]}")
    print(f"peak: fresh {fresh:.0f} MB, resumed {resumed:.0f} MB, ratio {resumed / fresh:.3f}")
    for how, pause in re.findall(r"(Saving|Saved) .* paused for (\S+) s", job.output.read_text()):
        print(f"a save {'in the background' if how == 'Saving' else 'in place'} stalls {pause} s")
    return None


if __name__ == "__main__":
    main()
