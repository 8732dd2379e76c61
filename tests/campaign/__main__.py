"""Hit short training runs with faults at random moments, and compare each with a clean run.

The same command goes on after a stop. A full disk needs the right to mount one: run this as root,
or under `unshare --map-root-user --mount`.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # Set before torch is imported, since a fork copies no threads.

from tqdm import tqdm

from asr_core.storage import files
from asr_core.system import processes
from tests.campaign import report
from tests.campaign.disk import can_mount
from tests.campaign.job import warm_up, write_corpus
from tests.campaign.plan import KINDS, Series, plan_series
from tests.campaign.series import run_series


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="for the runs and the results")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=4, help="so many runs at a time")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), metavar="KIND", help="(all)")
    return parser.parse_args()


def _set_up_lane(parent: int) -> None:
    processes.die_with_parent(parent)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # This unmounts the lane's disk.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _result_path(series: Series, root: Path) -> Path:
    return root / "results" / f"{series.number:04d}.json"


def _run_and_record(series: Series, root: Path, mounts: bool) -> None:
    try:
        files.write_json(_result_path(series, root), run_series(series, root, mounts=mounts))
    except SystemExit:
        os._exit(1)


def _stop(*_: object) -> None:
    for lane in multiprocessing.active_children():
        while lane.is_alive():  # A signal is lost if it lands in a finaliser.
            lane.terminate()
            lane.join(5)
    print("Stopped. The same command goes on.", file=sys.stderr)
    os._exit(75)


def main() -> None:
    """Run the series that have no result yet, print the report, and exit with 1 on any finding."""
    arguments = _parse()
    root = arguments.dir.absolute()
    kinds = arguments.kinds or list(KINDS)
    (root / "results").mkdir(parents=True, exist_ok=True)
    mounts = "full disk" in kinds
    if mounts and not can_mount(root):
        sys.exit("Cannot mount a disk to fill. See --help, or name the other --kinds.")
    wanted = {"faults": arguments.faults, "seed": arguments.seed, "kinds": kinds}
    if files.read_json_or(root / "campaign.json", wanted) != wanted:
        sys.exit(f"{root} holds a campaign of other --faults, --seed or --kinds.")
    files.write_json(root / "campaign.json", wanted)
    if not (root / "corpus").exists():
        write_corpus(root / "corpus")
    warm_up()
    planned = plan_series(arguments.faults, arguments.seed, kinds)
    remaining = [series for series in planned if not _result_path(series, root).exists()]
    fork = multiprocessing.get_context("fork")
    tqdm.monitor_interval = 0
    with ProcessPoolExecutor(arguments.lanes, fork, _set_up_lane, (os.getpid(),)) as lanes:
        futures = [lanes.submit(_run_and_record, series, root, mounts) for series in remaining]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        done = len(planned) - len(remaining)
        for each in tqdm(as_completed(futures), total=len(planned), initial=done, unit="series"):
            error = each.exception()
            if error:  # This is a bug in the campaign itself.
                traceback.print_exception(error)
                _stop()
    results = [files.read_json(_result_path(series, root)) for series in planned]
    print(report.format_report(results))
    sys.exit(1 if report.list_findings(results) else 0)


if __name__ == "__main__":
    main()
