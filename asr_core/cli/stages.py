"""What a recipe's `run.sh` hands over to: `stages RECIPE NUMBER=SCRIPT... -- ARGUMENTS`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from asr_core.errors import Refused, Stopped
from asr_core.system import processes

_PARTS_OF_DECODING = ("lm", "lexicon", "graph")
_USAGE = """Usage: run.sh [--stage N] [--stop-stage M] [overrides]
Stages: {}. Each skips what is done already.
decode.py first makes what its method needs of the stages lm, lexicon and graph, in that order."""


def run_stages(recipe: Path, scripts: dict[int, str], arguments: list[str]) -> int:
    """Returns the exit status of the first that does not finish."""
    stages = ", ".join(f"{number} {script}" for number, script in scripts.items())
    if {"-h", "--help"} & set(arguments):
        print(_USAGE.format(stages))
        return 0
    numbers = {str(number): number for number in range(max(9, *scripts) + 1)}
    numbers |= {x: n for n in scripts if scripts[n] == "decode.py" for x in _PARTS_OF_DECODING}
    bounds = {"--stage": "0", "--stop-stage": str(max(scripts))}
    overrides, rest = [], iter(arguments)
    for argument in rest:
        if argument not in bounds:
            overrides.append(argument)
        elif (bound := next(rest, "")) in numbers:
            bounds[argument] = bound
        else:
            choices = f"a stage from {min(scripts)} to {max(scripts)}, or lm, lexicon or graph"
            print(f"Refused: {argument} takes {choices}.", file=sys.stderr)
            return Refused.exit_code
    first, last = bounds.values()
    for number, script in scripts.items():
        if numbers[first] <= number <= numbers[last]:
            print(f"Stage {number}: {script}", file=sys.stderr, flush=True)
            ends_within = script == "decode.py" and last in _PARTS_OF_DECODING
            part = [f"decode.stop_after={last}"] if ends_within else []
            if code := _run([sys.executable, str(recipe / script), *overrides, *part]):
                return code
    return 0


def _run(command: list[str]) -> int:
    """ASR_RUN_SH tells the script to die with this process, should that be killed outright."""
    job, stops = subprocess.Popen(command, env=os.environ | {"ASR_RUN_SH": "1"}), []

    def pass_on(number: int, frame: object) -> None:
        stops.append(number)
        job.terminate()

    for number in processes.STOP_SIGNALS:
        signal.signal(number, pass_on)
    code = job.wait()
    if stops and (code == 0 or -code in processes.STOP_SIGNALS):
        return Stopped.exit_code
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    end = sys.argv.index("--")
    listed = {int(n): script for n, _, script in (x.partition("=") for x in sys.argv[2:end])}
    sys.exit(run_stages(Path(sys.argv[1]), listed, sys.argv[end + 1 :]))
