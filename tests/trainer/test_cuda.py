import warnings

import pytest
import torch

from asr_core.trainer import Trainer
from tests.support import Run, assert_same_objective, write_part

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.mark.parametrize("optim", ["adam", "madam"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_trains_resumes_and_decodes(tmp_path, corpus, without_dropout, precision, optim):
    run = Run(tmp_path, corpus, device="cuda", precision=precision, optim=optim, model__dropout=0)
    run.train(train__max_steps=4).train().decode()
    assert run.column("utterances") == without_dropout.column("utterances")
    assert run.column("loss") == pytest.approx(without_dropout.column("loss"), rel=0.05)


def test_a_real_cuda_oom_costs_no_utterance(tmp_path):
    write_part(tmp_path / "train", [8 + 0.05 * n for n in range(60)])
    write_part(tmp_path / "dev", [2.0], speaker=2)
    options = {"device": "cuda", "model__dropout": 0, "model__subsampling_channels": 256}
    options |= {"train__batch_seconds": 600, "train__max_steps": 3, "memory__preflight": False}
    reference = Run(tmp_path / "reference", tmp_path, **options).train()
    cap = max(reference.column("peak_memory_mb")) / 4
    run = Run(tmp_path / "capped", tmp_path, memory__limit_mb=cap, **options).train()
    assert run.events("oom") and max(run.column("peak_memory_mb")) <= cap
    assert_same_objective(run, reference)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_reduce_the_same_gradient_as_one(tmp_path, corpus):
    one, two = (
        Run(
            tmp_path / str(n), corpus, device="cuda", model__dropout=0, distributed__nproc=n
        ).train()
        for n in (1, 2)
    )
    assert_same_objective(two, one)


@pytest.mark.parametrize("optim", ["adam", "madam"])
def test_the_host_waits_no_more_often_for_a_deeper_model_or_more_utterances(
    tmp_path, corpus, monkeypatch, optim
):
    step, waits = Trainer.step, []

    def counting(self, update):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            step(self, update)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchroniz" in str(each.message) for each in caught))

    monkeypatch.setattr(Trainer, "step", counting)
    for layers, seconds in ((1, 4), (6, 16)):
        sizes = {"model__layers": layers, "train__batch_seconds": seconds}
        Run(tmp_path / str(layers), corpus, device="cuda", optim=optim, **sizes).here()
    assert 0 < waits[7] == waits[15] <= 12
