import numpy as np
import pytest
import torch
from lhotse.utils import rich_exception_info

from asr_core.oom import is_out_of_memory

FAILURES = [
    lambda: torch.empty(1 << 60, dtype=torch.uint8),
    lambda: np.empty(1 << 60, dtype=np.uint8),
    lambda: bytearray(1 << 60),
]


@pytest.mark.parametrize("fail", FAILURES + [rich_exception_info(each) for each in FAILURES])
def test_real_allocation_failures_are_recognised_also_through_lhotse(fail):
    with pytest.raises((RuntimeError, MemoryError, TypeError)) as caught:
        fail()
    assert is_out_of_memory(caught.value)


def test_other_errors_are_not():
    with pytest.raises(RuntimeError) as caught:
        torch.ones(2) @ torch.ones(3)
    assert not is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
    assert not is_out_of_memory(KeyError("out of memory"))
