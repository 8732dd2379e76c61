"""`asr drill`: run the user's own recipe briefly, without faults and with them."""

import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from asr_core.errors import Failed, Refused, Stopped
from asr_core.system import processes

_SIGNALS = (*processes.STOP_SIGNALS, signal.SIGHUP)


def run_drill(script: Path, overrides: list[str]) -> int:
    """Drill the recipe `script` with its Hydra `overrides`, and print the report.

    Return the exit code: 0 if every trial has held, and otherwise 1. In that case the logs stay in
    the scratch folder.
    """
    if not (script.is_file() and script.suffix == ".py"):
        problem = f"{script} is no Python file" if script.exists() else f"There is no file {script}"
        raise Refused(f"{problem}. Name a recipe's train.py, and then its settings.")
    for each in overrides:
        is_flag = each == "-m" or (len(each) > 2 and "--multirun".startswith(each))
        if is_flag or each.lstrip("+").upper() == "HYDRA.MODE=MULTIRUN":
            raise Refused(f"A drill takes one run. Drop {each}, and give each setting one value.")
    with ExitStack() as stack:
        for number in _SIGNALS:
            # A signal that is ignored, as under nohup, stays so.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        scratch = Path(tempfile.mkdtemp(prefix="asr-drill-"))
        keep_logs = True
        try:
            keep_logs = not _run_trials(script, overrides, scratch)
        except Failed as failure:
            raise Failed(f"{failure}\nThe logs are in {scratch}.") from None
        except (Refused, Stopped):
            keep_logs = False
            raise
        finally:
            _clean_up(scratch, keep_logs=keep_logs)
    if keep_logs:
        print(f"The logs are in {scratch}.")
        return 1
    return 0


def _stop(number: int, frame: object) -> NoReturn:
    for each in _SIGNALS:  # A second Ctrl-C must not interrupt the clean-up.
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(f"Received {signal.Signals(number).name}. The drill has left nothing behind.")


def _clean_up(scratch: Path, *, keep_logs: bool) -> None:
    large = [*scratch.glob("*/checkpoints"), scratch / "compiled", scratch / "prepared"]
    for folder in large if keep_logs else [scratch]:
        shutil.rmtree(folder, ignore_errors=True)


def _run_trials(script: Path, overrides: list[str], scratch: Path) -> bool:
    """Run all trials and print the report. Return whether all have held."""
    from asr_core.drill.report import format_report
    from asr_core.drill.trials import HELD, Drill

    tqdm.monitor_interval = 0
    started = time.monotonic()
    results = {}
    bar_format = "{desc}: {bar} {n}/{total} trials, {elapsed}"
    with tqdm(bar_format=bar_format, leave=False, dynamic_ncols=True, disable=None) as bar:
        drill = Drill(script, overrides, scratch, bar.refresh)
        bar.total = len(drill.trials)
        for number, name in enumerate(drill.trials, 1):
            bar.set_description_str(name)
            if bar.disable:
                print(f"Trial {number} of {bar.total}: {name}", file=sys.stderr, flush=True)
            results[name] = drill.run(name)
            bar.update()
    print(format_report(drill, results, time.monotonic() - started))
    return all(each.verdict == HELD for each in results.values())
