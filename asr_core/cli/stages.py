"""What a recipe's `run.sh` hands over to: `stages RECIPE NUMBER=SCRIPT... -- ARGUMENTS`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from asr_core.errors import Refused, Stopped
from asr_core.system import processes

_DECODING_SUBSTAGES = ("lm", "lexicon", "graph")
_USAGE = """Usage: run.sh [--stage N] [--stop-stage M] [overrides]
Stages: {}. Each skips what is done already.
decode.py first makes what its method needs of the stages lm, lexicon and graph, in that order."""


def run_stages(recipe: Path, scripts: dict[int, str], arguments: list[str]) -> int:
    """Run a recipe's stages in order, and return the exit status of the first to fail, or 0.

    Args:
        recipe: The recipe's folder.
        scripts: The script of each stage, by its number.
        arguments: Those of `run.sh`: `--stage`, `--stop-stage`, and overrides for every script.
    """
    stages = ", ".join(f"{number} {script}" for number, script in scripts.items())
    if {"-h", "--help"} & set(arguments):
        print(_USAGE.format(stages))
        return 0
    numbers = {str(number): number for number in range(max(9, *scripts) + 1)}
    for number, script in scripts.items():
        if script == "decode.py":
            numbers |= dict.fromkeys(_DECODING_SUBSTAGES, number)
    bounds = {"--stage": "0", "--stop-stage": str(max(scripts))}
    overrides = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument not in bounds:
            overrides.append(argument)
            continue
        bounds[argument] = next(remaining, "")
        if bounds[argument] not in numbers:
            choices = f"a stage from {min(scripts)} to {max(scripts)}, or lm, lexicon or graph"
            print(f"Refused: {argument} takes {choices}.", file=sys.stderr)
            return Refused.exit_code
    first, last = bounds.values()
    for number, script in scripts.items():
        if numbers[first] <= number <= numbers[last]:
            print(f"Stage {number}: {script}", file=sys.stderr, flush=True)
            command = [sys.executable, str(recipe / script), *overrides]
            if script == "decode.py" and last in _DECODING_SUBSTAGES:
                command.append(f"decode.stop_after={last}")
            code = _run(command)
            if code:
                return code
    return 0


def _run(command: list[str]) -> int:
    """Run a stage, passing stop signals on, and return its exit status as a shell would.

    ASR_RUN_SH tells the script to die with this process, should that be killed outright.
    """
    job = subprocess.Popen(command, env=os.environ | {"ASR_RUN_SH": "1"})
    received = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        job.terminate()

    for number in processes.STOP_SIGNALS:
        signal.signal(number, forward)
    code = job.wait()
    if received and (code == 0 or -code in processes.STOP_SIGNALS):
        return Stopped.exit_code
    return 128 - code if code < 0 else code


def _main() -> int:
    separator = sys.argv.index("--")
    scripts = {}
    for stage in sys.argv[2:separator]:
        number, _, script = stage.partition("=")
        scripts[int(number)] = script
    return run_stages(Path(sys.argv[1]), scripts, sys.argv[separator + 1 :])


if __name__ == "__main__":
    sys.exit(_main())
