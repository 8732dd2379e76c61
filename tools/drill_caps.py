"""Train under a series of real caps on one of two ranks, and compare with an uncapped run."""

import subprocess
import sys

from jobs import Job, kill, make_parser

SETTINGS = (
    "distributed.nproc=2",
    "model.dropout=0",
    "memory.preflight=false",
    "memory.wait_seconds=2",
    "train.micro_batch_seconds=10000",
)
_HANG_SECONDS = 600


def judge(job: Job, reference: Job, cap: int) -> tuple[bool, str]:
    process = job.start(f"memory.limit_mb=[null,{cap}]")
    try:
        code = process.wait(_HANG_SECONDS)
    except subprocess.TimeoutExpired:
        kill(process)
        return False, "HANG"
    if "Traceback" in job.output.read_text() or code not in (0, 2):
        return False, f"EXIT {code}: see {job.output}"
    if code == 2:
        return True, f"refused: {job.message}"
    retries, lost = sum(job.column("oom_retries")), job.events("set_aside")
    if lost:
        return True, f"reported deviation: {len(lost)} set aside, {retries} retries"
    return job.compare(reference)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--caps", required=True, help="in MB, with commas between them")
    arguments = parser.parse_args()
    reference, passed = Job(arguments, "uncapped", *SETTINGS).run(), True
    print(f"uncapped: a peak of {max(reference.column('peak_memory_mb')):.0f} MB")
    for cap in map(int, arguments.caps.split(",")):
        good, verdict = judge(Job(arguments, f"cap-{cap}", *SETTINGS), reference, cap)
        print(f"{cap} MB: {verdict}", flush=True)
        passed &= good
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
