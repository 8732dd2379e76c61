"""With stand-ins for what torch and the system say of a GPU."""

from types import SimpleNamespace

import pytest
import torch

from asr_core.distributed import devices, slurm
from asr_core.distributed.devices import select_device
from asr_core.distributed.members import Member, require_one_job
from asr_core.errors import Refused

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(*, cuda="13.0", starts=True, count=1, capability=(8, 0), built=CUDA_13):
        for name in ("nvidiactl", *(f"nvidia{n}" for n in range(count))):
            (tmp_path / name).touch()
        (tmp_path / "version").write_text("NVRM version: x86_64 Kernel Module  535.104.05  Sat\n")
        monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(devices, "_DRIVER", tmp_path / "version")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        gpu = SimpleNamespace(is_available=starts, device_count=count, get_arch_list=built)
        gpu.get_device_capability = capability
        gpu.get_device_name = "Tesla"
        for name, value in vars(gpu).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return make


@pytest.mark.parametrize(("cuda", "words"), [("13.0", "driver 535.104.05"), (None, "without CUDA")])
def test_a_gpu_that_torch_cannot_start_is_not_passed_over_in_silence(machine, caplog, cuda, words):
    machine(cuda=cuda, starts=False)
    assert select_device("cpu", 0, 1).type == "cpu" and not caplog.text
    assert select_device("auto", 0, 1).type == "cpu"
    assert "Running on the CPU, though there is a GPU" in caplog.text and words in caplog.text
    with pytest.raises(Refused, match=words):
        select_device("cuda", 0, 1)


@pytest.mark.parametrize(("count", "visible"), [(0, "0"), (1, ""), (1, "-1"), (1, "NoDevFiles")])
def test_no_gpu_or_a_hidden_one_is_no_cause_for_a_warning(
    machine, monkeypatch, caplog, count, visible
):
    machine(starts=False, count=count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert select_device("auto", 0, 1).type == "cpu" and not caplog.text


@pytest.mark.parametrize(("capability", "built"), [((7, 0), CUDA_13), ((12, 0), ["sm_90"])])
def test_a_gpu_that_the_build_has_no_kernels_for_is_refused(machine, capability, built):
    machine(capability=capability, built=built)
    with pytest.raises(Refused, match=f"no kernels for the Tesla, of .* {capability[0]}.0"):
        select_device("auto", 0, 1)


@pytest.mark.parametrize(
    "gpu",
    [
        {"capability": (8, 9)},
        {"capability": (13, 0)},
        {"capability": (9, 0), "built": ["sm_90a"]},
        {"capability": (9, 4), "built": ["gfx942"], "cuda": None},
    ],
)
def test_a_gpu_that_runs_an_earlier_ones_code_is_taken(machine, gpu):
    machine(**gpu)
    assert select_device("auto", 0, 1) == torch.device("cuda", 0)


def test_a_task_of_srun_may_see_all_gpus_of_its_node_or_only_its_own(machine, monkeypatch):
    machine(count=1)
    with pytest.raises(Refused, match="a GPU for each of the 4 ranks"):
        select_device("auto", 3, 4)
    monkeypatch.setenv(slurm._STEP, "41.0")
    assert select_device("auto", 3, 4).index == 0
    machine(count=4)
    assert select_device("auto", 3, 4).index == 3


def test_ranks_that_share_a_gpu_or_lack_one_are_named():
    def ranks(*gpus):
        return [Member(0, gpu, "", 1, 0.0) for gpu in gpus]

    require_one_job(ranks("a", "b", "c"))
    with pytest.raises(Refused, match="Ranks 1 and 2 have the same GPU"):
        require_one_job(ranks("a", "b", "b"))
    with pytest.raises(Refused, match="rank 2 has none"):
        require_one_job(ranks("a", "b", ""))
