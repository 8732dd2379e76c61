"""`asr drill`, for a process of `tests/warm.py` that forks the jobs.

TRIALS, if set, names those to run after the clean runs. With AS_ON_A_GPU a CPU promises no more
than a GPU does.
"""

import json
import os
import sys

from asr_core.cli.__main__ import main
from asr_core.drill import trials
from asr_core.drill.patching import after


def choose(drill, _):
    names = ["two clean runs", *json.loads(os.environ["TRIALS"])]
    drill.trials = {name: drill.trials[name] for name in names}


if "TRIALS" in os.environ:
    after(trials.Drill, "__init__", choose)
if "AS_ON_A_GPU" in os.environ:
    trials._EXACT_DEVICES = ()
sys.argv[1:1] = ["drill"]
main()
