import subprocess
import sys

from tests.support import ROOT

CAPPED = """
import re, resource
from asr_core.decoding.candidates import Candidate, Weights, choose_weights, weight_grid
from asr_core.scoring import bootstrap

used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (12 << 20),) * 2)
grid = weight_grid(Weights(), Weights._fields[:3])
candidates = [Candidate("wrong", -1, lm=-3)] * 999 + [Candidate("right", -4, lm=-1)]
print(choose_weights([(candidates, [1] * 999 + [0])], grid).lm_weight)
bootstrap.confidence_interval({(words, errors): 3 for words in range(1, 20) for errors in range(5)})
"""


def test_weights_are_chosen_and_scored_with_less_room_than_a_blas_buffer_takes():
    """In a new process, since OpenBLAS keeps its buffer."""
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr
