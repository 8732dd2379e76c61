"""Recognising a failed allocation, which every library words in its own way."""

import errno
import re

import torch

_ONEDNN = re.compile(r"could not (create|execute) a (primitive|memory|reorder)", re.IGNORECASE)
_WORDINGS = (
    r"out[ _]?of[ _]?memory|can(no|')t allocate memory|bad_alloc|not enough memory",
    r"Could not allocate \w+ object|Internal malloc \(\) failed",  # pybind11, libsndfile
    r"_STATUS_(\w+_)?ALLOC(ATION)?_FAILED|FFT_ALLOC_FAILED|cudaErrorMemoryAllocation",
    r"unable to find an engine to execute|Unable to find a valid cuDNN algorithm",
    r"miopenStatusAllocFailed",
    r"Failed to CUDA (calloc|malloc|host alloc)",  # NCCL, in the last lines of its error
    # The rest can have other causes, so a report of a shortage should quote the error. The first
    # is torch's allocator on a MIG slice, which fails while it words its own message.
    r"NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator",
    r"CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
    # No room for a stack, in Python's words and in C++'s; or for a library that is being imported.
    r"can't start new thread|^Resource temporarily unavailable$|failed to map segment",
    r"^error return without exception set$",  # Python 3.11, with no room for a call's frame
)
_PHRASES = re.compile("|".join(_WORDINGS), re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError | ImportError | SystemError) and _PHRASES.search(str(error)):
        return True
    # lhotse raises an error again with a longer message, and of the same type if it can. NumPy's
    # MemoryError cannot be made that way, and leaves a TypeError.
    wrapped = isinstance(error, TypeError) and "MemoryError" in str(error)
    cause = error.__context__ if wrapped else error.__cause__
    return is_onednn_failure(error) or (cause is not None and is_out_of_memory(cause))


def describe_shortage(rank: int, error: BaseException) -> str:
    said = str(error).partition("\n")[0][:200] or type(error).__name__
    return f"Rank {rank} ran out of memory outside a batch ({said})."


def is_onednn_failure(error: BaseException) -> bool:
    """oneDNN's way of running out of memory. From then on it fails even with memory to spare."""
    return isinstance(error, RuntimeError) and bool(_ONEDNN.search(str(error)))
