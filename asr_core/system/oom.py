"""Recognising a failed allocation, which every library words in its own way."""

import errno
import re

import torch

_ONEDNN = re.compile(r"could not (create|execute) a (primitive|memory|reorder)", re.IGNORECASE)
_MESSAGE_PATTERNS = (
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
    # There is no memory for a stack, in Python's and C++'s words, or for a library being imported.
    r"can't start new thread|^Resource temporarily unavailable$|failed to map segment",
    r"^error return without exception set$",  # Python 3.11, with no memory for a call's frame
)
_OOM_MESSAGE = re.compile("|".join(_MESSAGE_PATTERNS), re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or one that has caused it, is a failed allocation on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    is_generic = isinstance(error, RuntimeError | ImportError | SystemError)
    if is_generic and _OOM_MESSAGE.search(str(error)):
        return True
    # lhotse raises an error again with a longer message, and of the same type if it can. NumPy's
    # MemoryError cannot be made that way, and leaves a TypeError.
    is_wrapped = isinstance(error, TypeError) and "MemoryError" in str(error)
    cause = error.__context__ if is_wrapped else error.__cause__
    return is_onednn_failure(error) or (cause is not None and is_out_of_memory(cause))


def describe_oom(rank: int, error: BaseException) -> str:
    """Return the message for an OOM `error` that `rank` has met outside a batch."""
    detail = str(error).partition("\n")[0][:200] or type(error).__name__
    return f"Rank {rank} ran out of memory outside a batch ({detail})."


def is_onednn_failure(error: BaseException) -> bool:
    """Return whether `error` is oneDNN's way of running out of memory.

    After such an error oneDNN keeps failing, even with memory to spare.
    """
    return isinstance(error, RuntimeError) and bool(_ONEDNN.search(str(error)))
