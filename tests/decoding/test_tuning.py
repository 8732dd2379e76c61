import subprocess
import sys

import pytest

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.tuning import choose_weights, tune_weights, weight_grid
from tests.support import ROOT

CAPPED = """
import re, resource
from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.tuning import choose_weights, weight_grid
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


def test_the_weights_move_only_as_far_as_the_errors_ask():
    grid = weight_grid(Weights(word_bonus=0.3), ["lm_weight"])
    rivals = [Candidate("wrong", 0.0, -1.0), Candidate("right", -1.2, 0.0)]
    assert choose_weights([(rivals, [1, 0]), ([], [])], grid) == Weights(1.4, 0.3)
    assert choose_weights([(rivals, [1, 1])], grid) == Weights(0.5, 0.3)


@pytest.mark.parametrize(("errors_when_weak", "wanted"), [(2, 0.5), (0, 0.2)])
def test_weights_that_rank_well_and_mislead_the_search_are_not_chosen(errors_when_weak, wanted):
    tried = []

    def search(grid):
        tried.append(grid[0].lm_weight)
        if tried[-1] == 0.5:
            return [([Candidate("wrong", 0.0, -1.0), Candidate("right", -1.2, 0.0)], [1, 0])]
        return [([Candidate("other", 0.0)], [errors_when_weak if tried[-1] == 0.2 else 3])]

    assert tune_weights(search, Weights(), ["lm_weight"]) == Weights(wanted)
    assert tried == [0.5, 1.4, 0.2]


def test_no_weights_are_searched_with_twice():
    tried = []

    def search(grid):
        tried.append(grid[0].lm_weight)
        return [([Candidate("wrong", -0.3), Candidate("right", 0.0, -1.0)], [1, 0])]

    assert tune_weights(search, Weights(), ["lm_weight"]) == Weights(0.2)
    assert tried == [0.5, 0.2]


def test_a_weight_that_is_set_is_the_same_in_each_try():
    tried = []

    def search(grid):
        tried.append(grid[0])
        return [([Candidate("wrong", 0.0), Candidate("all right", -1.5, words=1)], [2, 0])]

    assert tune_weights(search, Weights(0.9), ["word_bonus"]) == Weights(0.9, 2.0)
    assert tried == [Weights(0.9, 0.0), Weights(0.9, 2.0)]
