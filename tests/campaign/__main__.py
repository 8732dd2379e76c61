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

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported: a fork takes no thread along

from tqdm import tqdm

from asr_core.storage import files
from asr_core.system import processes
from tests.campaign import table
from tests.campaign.deck import KINDS, Series, deal
from tests.campaign.job import warm_up, write_corpus
from tests.campaign.series import play
from tools.campaign.job import can_mount


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="for the runs and the results")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=4, help="so many runs at a time")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), metavar="KIND", help="(all)")
    return parser.parse_args()


def _enter_lane(parent: int) -> None:
    processes.die_with_parent(parent)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its disk is unmounted
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _result_of(series: Series, root: Path) -> Path:
    return root / "results" / f"{series.number:04d}.json"


def _play(series: Series, root: Path, mounts: bool) -> None:
    try:
        files.write_json(_result_of(series, root), play(series, root, mounts=mounts))
    except SystemExit:
        os._exit(1)


def _stop(*_: object) -> None:
    for lane in multiprocessing.active_children():
        while lane.is_alive():  # a signal is lost if it lands in a finaliser
            lane.terminate()
            lane.join(5)
    print("Stopped. The same command goes on.", file=sys.stderr)
    os._exit(75)


def main() -> None:
    arguments = _parse()
    root, kinds = arguments.dir.absolute(), arguments.kinds or list(KINDS)
    (root / "results").mkdir(parents=True, exist_ok=True)
    if (mounts := "full disk" in kinds) and not can_mount(root):
        sys.exit("Cannot mount a disk to fill. See --help, or name the other --kinds.")
    wanted = {"faults": arguments.faults, "seed": arguments.seed, "kinds": kinds}
    if files.read_json_or(root / "campaign.json", wanted) != wanted:
        sys.exit(f"{root} holds a campaign of other --faults, --seed or --kinds.")
    files.write_json(root / "campaign.json", wanted)
    if not (root / "corpus").exists():
        write_corpus(root / "corpus")
    warm_up()
    dealt = deal(arguments.faults, arguments.seed, kinds)
    left = [series for series in dealt if not _result_of(series, root).exists()]
    fork, tqdm.monitor_interval = multiprocessing.get_context("fork"), 0
    with ProcessPoolExecutor(arguments.lanes, fork, _enter_lane, (os.getpid(),)) as lanes:
        playing = [lanes.submit(_play, series, root, mounts) for series in left]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop)
        done = len(dealt) - len(left)
        for each in tqdm(as_completed(playing), total=len(dealt), initial=done, unit="series"):
            if error := each.exception():  # of the campaign itself
                traceback.print_exception(error)
                _stop()
    results = [files.read_json(_result_of(series, root)) for series in dealt]
    print(table.describe(results))
    sys.exit(1 if table.findings(results) else 0)


if __name__ == "__main__":
    main()
