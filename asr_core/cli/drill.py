"""`asr drill`: the user's own recipe, briefly, clean and under faults."""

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
    if not (script.is_file() and script.suffix == ".py"):
        fault = f"{script} is no Python file" if script.exists() else f"There is no file {script}"
        raise Refused(f"{fault}. Name a recipe's train.py, and then its settings.")
    for each in overrides:
        is_flag = each == "-m" or (len(each) > 2 and "--multirun".startswith(each))
        if is_flag or each.lstrip("+").upper() == "HYDRA.MODE=MULTIRUN":
            raise Refused(f"A drill takes one run. Drop {each}, and give each setting one value.")
    with ExitStack() as stack:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        scratch, keeps_logs = Path(tempfile.mkdtemp(prefix="asr-drill-")), True
        try:
            keeps_logs = not _run_trials(script, overrides, scratch)
        except Failed as failure:
            raise Failed(f"{failure}\nThe logs are in {scratch}.") from None
        except (Refused, Stopped):
            keeps_logs = False
            raise
        finally:
            _clear(scratch, keeps_logs=keeps_logs)
    if keeps_logs:
        print(f"The logs are in {scratch}.")
    return int(keeps_logs)


def _stop(number: int, frame: object) -> NoReturn:
    for each in _SIGNALS:  # a second Ctrl-C must not cut the clearing up short
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(f"Received {signal.Signals(number).name}. The drill has left nothing behind.")


def _clear(scratch: Path, *, keeps_logs: bool) -> None:
    large = [*scratch.glob("*/checkpoints"), scratch / "compiled", scratch / "prepared"]
    for folder in large if keeps_logs else [scratch]:
        shutil.rmtree(folder, ignore_errors=True)


def _run_trials(script: Path, overrides: list[str], scratch: Path) -> bool:
    """Print the report; return whether all has held."""
    from asr_core.drill.report import describe
    from asr_core.drill.trials import HELD, Drill

    tqdm.monitor_interval = 0
    started, results = time.monotonic(), {}
    form = "{desc}: {bar} {n}/{total} trials, {elapsed}"
    with tqdm(bar_format=form, leave=False, dynamic_ncols=True, disable=None) as bar:
        drill = Drill(script, overrides, scratch, bar.refresh)
        bar.total = len(drill.trials)
        for number, name in enumerate(drill.trials, 1):
            bar.set_description_str(name)
            if bar.disable:
                print(f"Trial {number} of {bar.total}: {name}", file=sys.stderr, flush=True)
            results[name] = drill.run(name)
            bar.update()
    print(describe(drill, results, time.monotonic() - started))
    return all(each.verdict == HELD for each in results.values())
