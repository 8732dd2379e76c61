import torch

from tests.support import asr


def test_a_gpu_that_this_torch_has_no_kernels_for_is_shown_as_unusable(monkeypatch):
    gpu = {"is_available": True, "device_count": 1, "get_arch_list": ["sm_75", "compute_120"]}
    gpu |= {"get_device_capability": (7, 0), "get_device_name": "V100", "mem_get_info": (1, 2)}
    for name, value in gpu.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "has no kernels for the V100" in asr("doctor")


def test_doctor_reports_the_machine():
    report = asr("doctor")
    assert all(words in report for words in ("torch  ", "GPUs", "k2  ", "GB free in /dev/shm"))
