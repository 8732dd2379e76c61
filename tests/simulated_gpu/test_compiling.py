"""The accelerated path, compiled for an H100 by Inductor and Triton. No kernel is launched."""

import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from asr_core.accelerate import graphed
from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.static_shape import StaticShape
from asr_core.data.load.loading import load
from asr_core.data.load.plan import item_at
from asr_core.optim.gradients import Gradients
from tests.data.test_reader import make_reader
from tests.simulated_gpu.runtime import TRITON_RUN
from tests.support import load_recipe, whole_loss

pytestmark = pytest.mark.long
DEVICE = torch.device("cuda", 0)
SHAPE = StaticShape(frames=256, tokens=128, utterances=4, longest=128, most_tokens=64)
SHARED_BYTES = 227 * 1024


class Driver:
    utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES})

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class WithoutGraphs:
    """A recorder that runs the work again in place of a replay."""

    def __init__(self, device):
        pass

    def warm_up(self, work):
        work()

    def capture(self, work):
        results = [each.detach() for each in work()]
        return lambda: results


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The kernels that have been compiled: Inductor's, and our own."""
    kernels = SimpleNamespace(inductor=[], own=[])

    def compile_own(kernel, *args, **options):
        kernels.own.append(TRITON_RUN(kernel, *args, **options | {"warmup": True}))

    def keep_compiled(tuner):
        kernels.inductor += [each.kernel for each in tuner.compile_results]

    triton.runtime.driver.set_active(Driver())
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(config, "compile_threads", 1)
    monkeypatch.setattr(config, "use_static_cuda_launcher", False)
    # Without cuDNN, Inductor expects a convolution's result in another layout than the CPU's.
    monkeypatch.setattr(config, "size_asserts", False)
    monkeypatch.setattr(triton.JITFunction, "run", compile_own)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(CachingAutotuner, "_make_launchers", keep_compiled)
    monkeypatch.setattr(CachingAutotuner, "_dynamic_scale_rblock", lambda _: None)
    monkeypatch.setattr(CachingAutotuner, "run", lambda *_, **__: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(
        torch._C._dynamo.guards,
        "_empty_strided_cuda",
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=DEVICE),
    )
    monkeypatch.setattr(graphed, "make_recorder", WithoutGraphs)
    counters.clear()
    return kernels


def test_the_conformer_compiles_for_sm_90_without_a_graph_break(built, own_corpus):
    recipe = load_recipe("librispeech")
    sizes = {"dim": 512, "heads": 8, "hidden_dim": 2048, "subsampling_channels": 512}
    model = recipe.build_model(recipe.ModelConfig(**sizes, layers=2, decoder_layers=2), 80, 5000)
    gradients = Gradients(model.to(DEVICE).parameters())
    reader = replace(make_reader(own_corpus), defers_features=True)
    items = [item_at(reader.manifest, row) for row in range(2)]
    examples = load(reader, items, lambda: None).examples
    path = PackedPath(model, SHAPE, reader, Compiler("inductor", None, 1, nullcontext, int), DEVICE)
    with path.running(examples, 1) as examples:
        with torch.autocast("cuda", torch.bfloat16):
            loss = whole_loss(recipe, model, examples.batch(DEVICE, 1))
        loss.total.backward()
    names = {kernel.name for kernel in built.own}
    print(f"\n{len(built.inductor)} kernels of Inductor's, and ours: {', '.join(sorted(names))}")
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] >= 4
    assert gradients.touched == 2 ** len(gradients.params) - 1
    assert len(built.inductor) > 100 and {"_attend", "_d_keys", "_sum_paths"} <= names
    for kernel in (*built.inductor, *built.own):
        assert re.search(r"\.target sm_90", kernel.asm["ptx"]) and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
