import os

import numpy as np
import pytest
import torch
from lhotse.utils import rich_exception_info

from asr_core.system.oom import is_out_of_memory
from tests.support import ENVIRONMENT
from tests.warm import run_warm

DEEP = """
import resource, sys
from asr_core.system.oom import is_out_of_memory

def descend(depth):
    return depth and descend(depth - 1)

sys.setrecursionlimit(10**6)
lifted = resource.getrlimit(resource.RLIMIT_DATA)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 20, lifted[1]))
try:
    descend(10**5)
except Exception as error:
    resource.setrlimit(resource.RLIMIT_DATA, lifted)
    print(is_out_of_memory(error))
"""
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


NCCL = "unhandled cuda error (run with NCCL_DEBUG=INFO for details)\nLast error:\n"
NVML = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/{}.cpp":830, please report a bug'


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "miopenStatusAllocFailed",
        "hipErrorOutOfMemory",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        NVML.format("CUDACachingAllocator"),
        NCCL + "Failed to CUDA calloc 10485760 bytes",
        NCCL + "Failed to CUDA calloc async 608 bytes",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    ],
)
def test_the_gpu_libraries_own_words_for_a_shortage_are_recognised(text):
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "miopenStatusBadParm",
        NVML.format("driver_api"),
        NCCL + "Cuda failure 'invalid argument'",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasSgemm(handle)`",
    ],
)
def test_their_other_failures_are_not_taken_for_one(text):
    assert not is_out_of_memory(RuntimeError(text))


def test_a_call_that_finds_no_room_for_its_frame_is_a_shortage(tmp_path):
    script = tmp_path / "deep.py"
    script.write_text(DEEP)
    ended = run_warm(script, cwd=tmp_path, env=os.environ | ENVIRONMENT)
    assert ended.stdout == "True\n"
