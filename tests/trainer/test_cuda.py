"""These need a GPU: a real one, or that of `tools/test_simulated_gpu.sh`.

With ASR_TEST_DEVICE=cpu those that can run on a CPU do so, to try out `tools/gpu_check.sh`.
"""

import os
import time
import warnings
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch

from asr_core.accelerate.runner import Runner
from asr_core.data.load.loading import load
from asr_core.data.load.plan import item_at
from asr_core.data.load.transport import Uploader
from asr_core.data.load.workers import Workers
from asr_core.inference import Recognizer
from asr_core.layers.packing import Unsupported
from asr_core.losses import Metric
from asr_core.optim import Madam
from asr_core.run.clock import DeviceClock
from asr_core.trainer import Trainer
from asr_core.trainer.backward import Backward
from tests import support
from tests.data.test_reader import make_reader
from tests.inference.beeping import RATE, say, sentences
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.models.small_whisper import WINDOW_SECONDS, fine_tune_briefly
from tests.seams import train_with
from tests.speech import write_part
from tests.support import STREAMING, TRANSDUCER, assert_same_objective

KIND = os.environ.get("ASR_TEST_DEVICE", "cuda")
DEVICE = torch.device("cuda", 0) if KIND == "cuda" else torch.device("cpu")
pytestmark = pytest.mark.skipif(
    KIND == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"
)
only_cuda = pytest.mark.skipif(KIND != "cuda", reason="needs a GPU")
IS_REAL = KIND == "cuda" and not os.environ.get("ASR_SIMULATED_GPUS")
only_real = pytest.mark.skipif(not IS_REAL, reason="needs a real GPU")
STREAMING_TRANSDUCER = TRANSDUCER | STREAMING | {"model__dropout": 0, "optim": "muon"}
STREAMING_TRANSDUCER |= {"train__max_steps": 3, "memory__preflight": False}
CAUSAL_ZIPFORMER = support.ZIPFORMER | STREAMING | {"model__dropout": 0, "train__max_steps": 2}
CAUSAL_ZIPFORMER |= {"memory__preflight": False, "loss__consistency_weight": 0}
Run = partial(support.Run, train__accelerate="false")  # that path has tests of its own


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def has_bf16():
    return KIND == "cuda" and torch.cuda.get_device_capability()[0] >= 8


@pytest.mark.parametrize("optim", ["adam", "madam"])
@pytest.mark.parametrize("precision", ["fp32", pytest.param("auto", marks=only_cuda), "fp16"])
def test_a_gpu_trains_resumes_and_decodes(tmp_path, corpus, without_dropout, precision, optim):
    run = Run(tmp_path, corpus, device=KIND, precision=precision, optim=optim, model__dropout=0)
    run.overrides["memory.preflight"] = IS_REAL or optim == "adam"
    stop, end = (4, 8) if IS_REAL else (2, 3)
    run.here(train__max_steps=stop, data__num_workers=2).here(train__max_steps=end)
    chosen = {"auto": "bf16" if has_bf16() else "fp32"}.get(precision, precision)
    assert f"{chosen} on 1 x {KIND}" in run.output
    assert run.column("utterances") == without_dropout.column("utterances")[:end]
    assert run.column("loss") == pytest.approx(without_dropout.column("loss")[:end], rel=0.05)
    if optim == "adam":  # Decoding never meets the optimizer.
        search = {"decode__method": "attention_rescoring", "decode__beam": 4}
        run.here("decode.py", data__num_workers=1, **search)
        assert run.result("attention_rescoring")["undecoded"] == 0


@pytest.fixture(scope="module")
def transducer_on_a_cpu(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("cpu"), corpus, **STREAMING_TRANSDUCER).here()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_streaming_transducer_with_two_views_trains_as_on_a_cpu(
    tmp_path, corpus, transducer_on_a_cpu, precision
):
    if KIND == "cuda" and precision == "bf16" and not has_bf16():
        pytest.skip("needs bf16")
    run = Run(tmp_path, corpus, device=KIND, precision=precision, **STREAMING_TRANSDUCER).here()
    assert run.column("loss") == pytest.approx(transducer_on_a_cpu.column("loss"), rel=0.05)
    run.here("decode.py", decode__method="modified_beam", decode__chunk_ms=320, decode__beam=4)
    assert run.result("modified_beam__320ms")["undecoded"] == 0


@pytest.fixture(scope="module")
def zipformer_on_a_cpu(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("cpu"), corpus, **CAUSAL_ZIPFORMER).here()


@pytest.mark.parametrize("precision", ["fp32", pytest.param("auto", marks=only_cuda), "fp16"])
def test_a_causal_zipformer_trains_and_resumes_as_on_a_cpu(
    tmp_path, corpus, zipformer_on_a_cpu, precision
):
    run = Run(tmp_path, corpus, device=KIND, precision=precision, **CAUSAL_ZIPFORMER)
    if precision == "fp32":
        run.here(train__max_steps=1)
    run.here(train__accelerate="auto")
    for key in ("loss", "grad_norm"):
        bound = 1e-3 if precision == "fp32" else 0.1
        assert run.column(key) == pytest.approx(zipformer_on_a_cpu.column(key), rel=bound)
    if precision == "fp32":
        found, expected = (
            Recognizer(run.exp_dir, device=device, method="greedy").stream(RATE).feed(say("DO RE"))
            for device in (KIND, "cpu")
        )
        assert IS_REAL or found == expected


def test_a_stream_hears_the_words(transducer):
    stream = Recognizer(transducer.exp_dir, device=KIND, method="modified_beam").stream(RATE)
    words = stream.feed(say("DO RE MI FA")).settled + stream.finish().settled
    assert [word.text for word in words] == ["DO", "RE", "MI", "FA"]


def test_a_recipes_own_optimizer_state_and_metrics_train_and_resume_as_on_a_cpu(tmp_path, corpus):
    def loss(loss, model, batch, level):
        loss.total = loss.total * (1 + level.weight.sum())
        loss.metrics = {"bins": Metric(batch.features.abs().sum((0, 1)), loss.frames)}

    def follow(trainer, metrics):
        weight = trainer.state["level"].weight
        weight.lerp_(metrics["bins"].to(weight) / 1000, 0.5)

    seams = {"loss": loss, "after_step": follow}
    seams["build_state"] = lambda model: {"level": torch.nn.LayerNorm(80)}
    seams["build_optimizer"] = lambda model: torch.optim.NAdam(model.parameters(), eps=1e-3)
    options = {"precision": "fp32", "model__dropout": 0, "train__ema_decay": 0.5}
    reference = train_with(Run(tmp_path / "reference", corpus, **options), **seams)
    run = Run(tmp_path / "run", corpus, device=KIND, **options)
    train_with(train_with(run, overrides={"train__max_steps": 3}, **seams), **seams)
    assert run.column("loss") == pytest.approx(reference.column("loss"), rel=1e-3)
    for name in ("ema", "extra"):
        torch.testing.assert_close(run.tensors(name), reference.tensors(name), rtol=1e-3, atol=1e-4)


def test_wav2vec2_trains_as_on_a_cpu(tmp_path, corpus):
    pytest.importorskip("transformers")
    options = {"model__pretrained": write_wav2vec2(tmp_path / "model"), "model__dropout": 0}
    options |= {"features__kind": "waveform", "features__normalize": "none", "precision": "fp32"}
    options |= {"model__freeze_feature_extractor": False, "train__max_steps": 2}
    reference = Run(tmp_path / "reference", corpus, **options).here()
    run = Run(tmp_path / "run", corpus, device=KIND, data__num_workers=1, **options).here()
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(reference.column(key), rel=1e-3)


@pytest.mark.parametrize(
    ("head", "precision"),
    [("CTC", "fp16"), ("TDT", "fp32"), pytest.param("TDT", "auto", marks=only_cuda)],
)
def test_parakeet_trains_as_on_a_cpu_and_searches(tmp_path, head, precision):
    pytest.importorskip("transformers")
    from tests.models.small_encoders import fine_tune, write_parakeet

    write_part(tmp_path / "train", [1.0, 1.1, 1.2, 1.3])
    write_part(tmp_path / "dev", [1.0], speaker=2)
    model = write_parakeet(tmp_path / "model", head, num_hidden_layers=1)
    options = {"train__max_steps": 2, "memory__preflight": False, "model__lora_rank": 2}
    reference = fine_tune(tmp_path / "cpu", tmp_path, "parakeet", model, **options).here()
    run = fine_tune(tmp_path, tmp_path, "parakeet", model, **options)
    run.here(device=KIND, precision=precision, train__accelerate="auto")
    for key in ("loss", "grad_norm"):
        bound = 1e-3 if precision == "fp32" else 0.1
        assert run.column(key) == pytest.approx(reference.column(key), rel=bound)
    if precision == "auto":  # The search does not depend on how a run was trained.
        return
    found, expected = (
        Recognizer(model, device=device, hotwords=["do"], beam=2).transcribe(say("DO RE"), RATE)
        for device in (KIND, "cpu")
    )
    assert found and (IS_REAL or found == expected)


@pytest.fixture(scope="module")
def whisper_on_a_cpu(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("whisper")
    return fine_tune_briefly(folder, folder / "source").here()


@pytest.mark.parametrize("precision", ["fp32", pytest.param("auto", marks=only_cuda), "fp16"])
def test_whisper_trains_as_on_a_cpu_and_transcribes(tmp_path, whisper_on_a_cpu, precision):
    source = whisper_on_a_cpu.folder / "source"
    run = fine_tune_briefly(tmp_path, source, device=KIND, precision=precision)
    run.here(train__accelerate="auto" if precision == "auto" else "false")
    for key in ("loss", "grad_norm"):
        bound = 1e-3 if precision == "fp32" else 0.1
        assert run.column(key) == pytest.approx(whisper_on_a_cpu.column(key), rel=bound)
    if precision == "fp32":
        options = {"hotwords": ["DO"], "beam": 2, "window_seconds": 60}
        audio = say("DO RE MI FA DO RE MI FA DO")
        assert len(audio) > WINDOW_SECONDS * RATE
        found, expected = (
            Recognizer(run.exp_dir, device=device, **options).recognize(audio, RATE).words
            for device in (KIND, "cpu")
        )
        assert found and (IS_REAL or [x[:3] for x in found] == [x[:3] for x in expected])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pretraining_validates_as_on_a_cpu_and_trains(tmp_path, corpus, precision):
    pytest.importorskip("transformers")
    options = {"precision": "fp32", "train__max_steps": 0}
    reference = support.pretraining(tmp_path / "reference", corpus, **options).here()
    options |= {"checkpoint__restore_file": reference.exp_dir, "checkpoint__reset_meters": True}
    run = support.pretraining(tmp_path / "run", corpus, device=KIND, **options).here()
    assert run.state()["dev"]["loss"] == pytest.approx(reference.state()["dev"]["loss"], rel=1e-3)
    run.here(train__max_steps=3, precision=precision)
    assert run.column("step") == [1, 2, 3] and min(run.column("diversity_loss")[1:]) > 0


def test_madam_steps_as_on_a_cpu():
    results = []
    shapes = [(), (7,), (300, 270), (20, 30), (8, 1, 31), (16, 8, 3, 3)] * 2
    for device in (torch.device("cpu"), DEVICE):
        torch.manual_seed(0)
        params = [torch.randn(shape).to(device) / 10 for shape in shapes]
        optimizer = Madam(params, lr=0.01)
        for step in range(4):
            for param in params[step % 2 :]:
                param.grad = torch.randn(param.shape).to(device) * (1 + 9 * (step == 2))
            optimizer.step()
            optimizer.zero_grad()
        results.append(params)
    torch.testing.assert_close(*results, rtol=0, atol=1e-5, check_device=False)


def test_shares_arrive_on_the_device_whole_while_it_is_busy(own_corpus):
    reader = make_reader(own_corpus)
    busy = torch.eye(4096 if IS_REAL else 8, device=DEVICE)
    shares = [[item_at(reader.manifest, (n + row) % 24) for row in range(8)] for n in range(12)]
    batches = []
    with closing(Workers([reader], 3, 60, DEVICE)) as workers:
        workers.follow(reader, iter(shares))
        for _ in shares:
            examples = workers.take(lambda: None).examples
            assert {each.device for each in examples.tensors} == {DEVICE}
            for _ in range(20):  # so that later shares arrive before this one has been read
                busy = busy @ busy
            batches.append(examples.batch(DEVICE, 0))
    for share, batch in zip(shares, batches, strict=True):
        expected = load(reader, share, lambda: None).examples.batch(torch.device("cpu"), 0)
        assert batch.features.cpu().equal(expected.features)
        assert batch.tokens.cpu().equal(expected.tokens)


@only_cuda
def test_a_share_stays_in_pinned_memory_if_the_gpu_is_full():
    tensors = [torch.ones(1 << 26 if IS_REAL else 1 << 22, pin_memory=True)]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        (uploaded,) = Uploader(DEVICE).upload(tensors)
        assert uploaded is tensors[0]
        assert uploaded.is_pinned() or not IS_REAL  # The simulated GPU pins nothing.
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@only_real
def test_the_clock_tells_a_busy_gpu_from_an_idle_one():
    x = torch.eye(8192, device=DEVICE)
    float((x @ x)[0, 0])
    with closing(DeviceClock.for_device(DEVICE)) as clock:
        with clock.running():
            time.sleep(0.5)
        assert clock.take_seconds() < 0.1
        with clock.running():
            until = time.monotonic() + 0.5
            while time.monotonic() < until:
                float((x @ x @ x)[0, 0])
        assert clock.take_seconds() > 0.35


@only_cuda
def test_a_real_cuda_oom_costs_no_utterance(tmp_path):
    count, shortest, channels = (60, 8, 256) if IS_REAL else (16, 2, 48)
    write_part(tmp_path / "train", [shortest + 0.05 * n for n in range(count)])
    write_part(tmp_path / "dev", [2.0], speaker=2)
    options = {"device": "cuda", "precision": "fp32", "data__num_workers": 2}
    options |= {"model__dropout": 0, "model__subsampling_channels": channels}
    options |= {"train__batch_seconds": 600, "train__max_steps": 3, "memory__preflight": False}
    reference = Run(tmp_path / "reference", tmp_path, **options).train(cold=IS_REAL)
    cap = max(reference.column("peak_memory_mb")) / 4
    run = Run(tmp_path / "capped", tmp_path, memory__limit_mb=cap, **options).train(cold=IS_REAL)
    assert run.events("oom") and max(run.column("peak_memory_mb")) <= cap
    assert_same_objective(run, reference)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharded", [False, True])
def test_two_gpus_reduce_the_same_gradient_as_one(tmp_path, corpus, sharded):
    options = {"device": KIND, "precision": "fp32", "model__dropout": 0}
    options |= {"distributed__shard_optimizer": sharded}
    options |= {"train__max_steps": 8 if IS_REAL else 3}
    one, two = (Run(tmp_path / str(n), corpus, **options) for n in (1, 2))
    assert_same_objective(two.train(distributed__nproc=2, cold=IS_REAL), one.here())


@only_real
@pytest.mark.parametrize("optim", ["adam", "madam"])
def test_the_host_waits_no_more_often_for_a_deeper_model_or_more_utterances(
    tmp_path, corpus, monkeypatch, optim
):
    step = Trainer.step
    waits = []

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


def test_a_gpu_transcribes_in_batches_and_aligns(trained):
    recognizer = Recognizer(trained.exp_dir, device=KIND)
    texts = sentences(6)
    assert [each.text for each in recognizer.recognize_all(map(say, texts), RATE)] == texts
    assert recognizer.align(say(texts[0]), texts[:1], RATE)[0].confidence > 0.5


@only_cuda
@pytest.mark.parametrize(("model", "incidents"), [(STREAMING, 0), ({}, 2)])
def test_by_default_a_model_that_cannot_be_accelerated_keeps_its_learnt_limit(
    tmp_path, corpus, monkeypatch, model, incidents
):
    run = support.Run(tmp_path, corpus, device="cuda", memory__preflight=False, **model)
    monkeypatch.setattr(Runner, "check_equivalence", mock.Mock(side_effect=Unsupported("planted")))
    forward = Backward.forward

    def in_little_memory(passes, examples, *rest):
        if len(examples.ids) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(passes, examples, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backward, "forward", in_little_memory)
        run.here(train__max_steps=1)
    run.here(train__max_steps=2)
    assert len(run.events("not_accelerated")) == incidents and run.column("oom_retries")[0]
    assert min(run.column("micro_batches")) > 1
