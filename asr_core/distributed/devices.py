"""Choosing a rank's device, and explaining why a GPU that is present cannot be used."""

import logging
import os
import re
from pathlib import Path

import torch

from asr_core.distributed import slurm
from asr_core.errors import Refused

log = logging.getLogger(__name__)
_DEVICE_FILES = Path("/dev")
_DRIVER = Path("/proc/driver/nvidia/version")
_DEVICE_FAULT = re.compile(r"CUDA (driver )?error|cuDNN error|HIP error")


class TooFewGpus(Refused):
    """The refusal of more ranks than the machine has GPUs. Its `count` is how many it has."""

    count = 0


def is_device_fault(error: BaseException) -> bool:
    """Return whether `error` says that this rank's GPU has failed, as at an ECC error."""
    is_runtime_error = isinstance(error, RuntimeError)
    return is_runtime_error and bool(_DEVICE_FAULT.search(str(error)))


def select_device(name: str, local_rank: int, local_size: int) -> torch.device:
    """Return the device of this rank, or refuse if the requested one cannot be used.

    Args:
        name: The `device` setting: "cpu", "cuda" or "auto".
        local_rank: The index of this rank on its machine.
        local_size: The number of ranks on its machine.
    """
    if name == "cpu":
        return torch.device("cpu")
    # Without a usable driver torch may still count GPUs, since it asks another library for that.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and _has_gpu():
        if name != "auto":
            raise TooFewGpus(f"device={name} cannot be used. {_explain_unusable_gpu()}")
        log.warning(f"Running on the CPU, though there is a GPU. {_explain_unusable_gpu()}")
    if not count and name == "auto":
        return torch.device("cpu")
    # srun may show each task its own GPUs alone. The ranks check later that none is shared.
    if count < (1 if slurm.step() else max(local_size, local_rank + 1)):
        refusal = TooFewGpus(
            f"device={name} needs a GPU for each of the {local_size} ranks on this machine, and "
            f"torch {torch.__version__} sees {count}. Use fewer ranks, or set device=cpu."
        )
        refusal.count = count
        raise refusal
    device = torch.device("cuda", local_rank % count)
    _require_kernels(device)
    return device


def get_gpu_uuid(device: torch.device) -> str:
    """Return the UUID of `device`, which is the same in all processes, or "" for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _has_gpu() -> bool:
    """Return whether there is an NVIDIA GPU that neither the user nor a scheduler has hidden."""
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False
    return any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICE_FILES.glob("nvidia[0-9]*"))


def _explain_unusable_gpu() -> str:
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} is built without CUDA. Install a CUDA build, or set "
            "device=cpu."
        )
    try:
        driver = "NVIDIA's driver " + re.findall(r"\d+\.\d+[.\d]*", _DRIVER.read_text())[0]
    except (OSError, IndexError):
        driver = "this machine's driver"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and cannot start it "
        f"with {driver}. Install a build for a CUDA version no higher than nvidia-smi shows, "
        "update the driver, or set device=cpu."
    )


def _require_kernels(device: torch.device) -> None:
    """Refuse a GPU for which this build of torch has no kernels.

    Machine code runs on later GPUs of the same major version, and PTX on all later ones.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if torch.version.cuda is None or not built:  # ROCm
        return
    capability = torch.cuda.get_device_capability(device)
    for kind, major, minor in built:
        is_compatible = kind == "compute" or int(major) == capability[0]
        if is_compatible and (int(major), int(minor)) <= capability:
            return
    raise Refused(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, "
        f"of compute capability {capability[0]}.{capability[1]}: it is built for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build that has them (an older GPU "
        "needs one for an older CUDA), or set device=cpu."
    )
