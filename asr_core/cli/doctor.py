"""`asr doctor`: what this machine and this environment offer."""

import importlib
import platform
import shutil
import sys
from importlib import metadata
from pathlib import Path

import psutil
import soundfile
import torch

from asr_core import __version__
from asr_core.distributed.devices import select_device
from asr_core.errors import Refused
from asr_core.lattices.install import install_advice, k2_problem
from asr_core.system import cgroups

_PACKAGES = ("lhotse", "av", "hydra-core", "sentencepiece", "safetensors", "numpy", "transformers")
_GB = 1e9


def run_doctor(folder: Path) -> None:
    """Print the versions, the devices, the memory, and the free space on the disk of `folder`."""
    memory = psutil.virtual_memory()
    backends = []
    for backend in ("gloo", "nccl"):
        is_available = getattr(torch.distributed, f"is_{backend}_available", None)
        if is_available and is_available():
            backends.append(backend)
    rows = {
        "asr-core": __version__,
        "Python": f"{platform.python_version()} at {sys.executable}, on {platform.platform()}",
        "torch": f"{torch.__version__}, built for CUDA {torch.version.cuda or 'none'}",
        **{name: _version(name) for name in _PACKAGES},
        "libsndfile": soundfile.__libsndfile_version__,
        "CPU": f"{cgroups.usable_cores()} cores; {memory.available / _GB:.1f} of "
        f"{memory.total / _GB:.1f} GB of memory free",
        "GPUs": _describe_gpus(),
        "distributed": ", ".join(backends) or "not built into this torch",
        "free disk": _describe_free_space(folder),
        "shared memory": _describe_free_space(Path("/dev/shm")),
        "k2": _describe_k2(),
    }
    for name, value in rows.items():
        print(f"{name:<14} " + value.replace("\n", "\n" + " " * 15))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_gpus() -> str:
    num_gpus = torch.cuda.device_count()
    if num_gpus:
        return "\n".join(_describe_gpu(number) for number in range(num_gpus))
    select_device("auto", 0, 1)  # This warns of a GPU that this torch cannot see.
    return "none that torch sees"


def _describe_gpu(number: int) -> str:
    try:
        select_device("cuda", number, 1)
        free, total = torch.cuda.mem_get_info(number)
        name = torch.cuda.get_device_name(number)
    except (RuntimeError, Refused) as error:  # A full or unusable card is a finding.
        return f"{number}: {str(error).splitlines()[0]}"
    return f"{number}: {name}, {free / _GB:.1f} of {total / _GB:.1f} GB free"


def _describe_free_space(folder: Path) -> str:
    try:
        usage = shutil.disk_usage(folder)
    except OSError as error:
        return f"{folder}: {error.strerror}"
    return f"{usage.free / _GB:.1f} of {usage.total / _GB:.1f} GB free in {folder.absolute()}"


def _describe_k2() -> str:
    problem = k2_problem()
    if problem:
        return f"{problem}. Only LF-MMI and decode.method=hlg need it.\n{install_advice()}"
    k2 = importlib.import_module("k2")
    version = importlib.import_module("_k2").version.__version__
    return f"{version}, {'with' if k2.with_cuda else 'without'} CUDA"
