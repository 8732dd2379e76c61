"""The LibriSpeech recipe, whose memory something else takes at the second update.

The shortage is a real cap. It is lifted once the batcher has waited for memory.
"""

import resource
import runpy
import sys

from asr_core.batching.batcher import Batcher
from asr_core.run.memory import MB
from tests.support import RECIPE

run = Batcher.run
wait = Batcher._wait
limits_before = []  # one entry for each call of `run`


def run_squeezed(self, *arguments, **options):
    limits_before.append(resource.getrlimit(resource.RLIMIT_DATA))
    if len(limits_before) == 2:
        tight = int((self._memory.used_mb() + 4) * MB)
        resource.setrlimit(resource.RLIMIT_DATA, (tight, limits_before[0][1]))
    run(self, *arguments, **options)


def wait_and_lift(self, *arguments):
    seconds = wait(self, *arguments)
    resource.setrlimit(resource.RLIMIT_DATA, limits_before[0])
    return seconds


if __name__ == "__main__":
    Batcher.run = run_squeezed
    Batcher._wait = wait_and_lift
    sys.path.insert(0, str(RECIPE))
    runpy.run_path(str(RECIPE / "train.py"), run_name="__main__")
