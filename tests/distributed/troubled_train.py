"""`tests/faulty_train.py`, with faults in how the ranks meet, sum and part.

TROUBLE is a JSON object. At that `call` of the function `at`, `rank` first does what `do` says.
With `only_joins` the ranks part as soon as they have met. With `decodes` this is `decode.py`.
"""

import json
import os
import runpy
import signal
import time
from contextlib import ExitStack

import torch.distributed as dist

from asr_core.distributed import watchdog
from asr_core.distributed.group import Group
from asr_core.drill.patching import before
from asr_core.launcher import launch
from asr_core.run.joining import join
from tests.faulty_train import recipe
from tests.support import RECIPE

TROUBLE = json.loads(os.environ["TROUBLE"])
calls = []


def inject(*arguments):
    calls.append(None)
    if TROUBLE.get("rank") not in (None, int(os.environ["RANK"])):
        return
    if len(calls) == TROUBLE.get("call", 1):
        if TROUBLE["do"] == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif TROUBLE["do"] == "hurry":
            watchdog._TIMEOUT_WHEN_STOPPING = 1.5
        elif TROUBLE["do"] == "sleep":
            time.sleep(TROUBLE["seconds"])
        else:
            raise dist.DistBackendError(TROUBLE["text"])


def only_join(cfg):
    with ExitStack() as stack:
        join(stack, cfg.distributed, cfg.device, cfg.memory)


before(Group if hasattr(Group, TROUBLE["at"]) else dist, TROUBLE["at"], inject)

if __name__ == "__main__" and TROUBLE.get("decodes"):
    runpy.run_path(str(RECIPE / "decode.py"), run_name="__main__")
elif __name__ == "__main__":
    launch(only_join if TROUBLE.get("only_joins") else recipe.train, recipe.Config)
