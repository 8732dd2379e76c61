import weakref
from contextlib import closing, suppress

import pytest
import torch

from asr_core.run import memory
from asr_core.run.memory import Memory, set_library_defaults


def test_the_users_own_allocator_settings_win(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    set_library_defaults()
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    environment.clear()
    environment["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:64"
    set_library_defaults()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in environment


@pytest.mark.parametrize(("limit_mb", "is_enabled"), [(None, True), (10**6, False)])
def test_onednn_is_off_for_as_long_as_a_cap_holds(monkeypatch, limit_mb, is_enabled):
    """Its convolutions can segfault where torch's own raise an error."""
    monkeypatch.setattr(memory, "_tune_malloc", lambda capped: None)  # which could not be undone
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    with closing(Memory(torch.device("cpu"), limit_mb)) as capped:
        capped.apply_cap()
        assert torch.backends.mkldnn.enabled == is_enabled
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_branches_that_a_failed_backward_pass_has_not_reached_are_released(mode):
    def fail(gradient):
        raise MemoryError

    weight = torch.ones(3, requires_grad=True)
    activation = torch.ones(3)
    reference = weakref.ref(activation)
    waiting = weight * activation
    failing = weight * 2
    failing.register_hook(fail)
    with suppress(MemoryError):
        (waiting + failing).sum().backward()
    del activation, waiting, failing
    assert reference() is not None
    with mode():
        Memory(torch.device("cpu"), None).release()
    assert reference() is None
