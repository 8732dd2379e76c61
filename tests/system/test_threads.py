import subprocess
import sys

import pytest

from tests.support import ROOT

# Each fork has a little more room, from less than a stack to more than enough.
SCRIPT = """
import os, re, resource, signal
from asr_core.system import threads

resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
for spare_kb in [*range(8150, 8400, 4), 20_000]:
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        continue
    signal.alarm(10)
    used_kb = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(resource.RLIMIT_DATA, ((used_kb + spare_kb) << 10, resource.RLIM_INFINITY))
    try:
        {start}
    except (OSError, RuntimeError):
        os._exit(75)
    os._exit(0)
"""


@pytest.mark.parametrize("start", ["threads.start(int, 'a')", "threads.Pool(1).submit(int)"])
def test_a_thread_at_the_edge_of_a_cap_starts_or_fails_but_never_hangs(start):
    command = [sys.executable, "-c", SCRIPT.format(start=start)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert (set(ended.stdout.split()), ended.stderr) == ({"0", "75"}, "")
