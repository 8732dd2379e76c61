import ctypes
import os

import pytest
import torch

from asr_core.lattices.checks import explain_k2_errors


def failing(check, times=2):
    """Fails as k2 does: through C's `printf`, and with one message for all checks."""
    libc = ctypes.CDLL(None)
    left = iter(range(times))

    @explain_k2_errors
    def work():
        if next(left, None) is None:
            return "done"
        libc.printf(
            b"[F] a.cu:1:void k2::F() %s\n\n\n[ Stack-Trace: ]\nbad_alloc\n", check.encode()
        )
        libc.fflush(None)
        raise RuntimeError("\n    Some bad things happened. Please read the above error messages")

    return work


@pytest.mark.parametrize(
    ("check", "is_size"),
    [
        ("Check failed: e == cudaSuccess (2 vs. 0)  Error: out of memory. ", True),
        ("Check failed: size >= 0 (-1803461652 vs. 0) Array size MUST be greater", True),
        ("Check failed: (1 + product) == (3 vs. 4) Problem size is too large for this", True),
        ("Too many keys for hash, please extend this code", True),
        ("Check failed: e == cudaSuccess (700 vs. 0)  Error: an illegal memory access", False),
        ("Check failed: size >= 0 (-1 vs. 0) Array size MUST be greater", False),
        ("Check failed: i < Dim() (559 vs. 559)", False),
    ],
)
def test_only_a_check_on_a_size_is_a_lack_of_memory(capfd, check, is_size):
    with pytest.raises(MemoryError if is_size else RuntimeError) as raised:
        failing(check)()
    assert " ".join(check.split()) in str(raised.value)
    assert "bad_alloc" not in str(raised.value)  # k2's stack is no part of the check
    os.write(1, b"the output is back")
    printed = capfd.readouterr().out
    assert printed.count(check) == 1 and printed.endswith("the output is back")


def test_a_check_that_passes_on_the_second_try_is_reported(caplog):
    assert failing("Error: out of memory", times=1)() == "done" and "second try" in caplog.text


def test_k2s_refusal_of_a_bad_graph_is_a_bug_that_names_the_check():
    pytest.importorskip("k2")
    from asr_core.lattices.mmi import Mmi, token_bigram

    loss = Mmi(token_bigram([[1]], 4), beam=8, den_scale=1)
    with pytest.raises(RuntimeError, match=r"k2 has failed a check: .*Check failed"):
        loss(torch.zeros(1, 5, 4), [5], [[-1, 2]])


def test_more_arcs_than_k2_can_count_are_a_lack_of_memory():
    k2 = pytest.importorskip("k2")
    with pytest.raises(MemoryError, match="size >= 0"):
        explain_k2_errors(k2.ctc_topo)(50_000)
