"""CUDA GPUs for a torch that was built without CUDA. They compute on the CPU.

Their tensors are plain ones on `cuda:N`, so autocast, autograd's threads and every `is_cuda` take a
GPU's branches. They refuse what a GPU does, run out of memory under a cap, and count the launches
and the host's waits. They have no pinned memory, cuDNN, fused attention or graphs, their streams
are only names, and their NCCL is gloo. So they show no race and no speed.

`tools/test_simulated_gpu.sh` runs tests on them. They use private interfaces of torch 2.13.
"""

import ctypes
import hashlib
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

_HOOKS = Path(__file__).with_name("hooks.cpp")
_BUILD = Path(__file__).resolve().parents[2] / "build" / "simulated_gpu"


def install(count):
    """Give this process `count` GPUs. It must not have imported torch yet."""
    assert "torch" not in sys.modules, "torch looks for a GPU's hooks only while it is imported."
    ctypes.CDLL(str(_build_hooks()))
    from tests.simulated_gpu import kernels, nccl, runtime

    runtime.install(count)
    kernels.install()
    nccl.install()


def _build_hooks():
    root = Path(find_spec("torch").origin).parent
    key = f"{root} {metadata.version('torch')} {_HOOKS.read_text()}"
    library = _BUILD / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILD / "lock"):
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", _HOOKS, f"-I{root}/include"]
            command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(library)
    return library
