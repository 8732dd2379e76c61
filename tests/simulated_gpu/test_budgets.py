"""Budgets for the host's launches and waits, which keep a real GPU idle.

The models have the presets' depths, and are narrow, since the counts hardly depend on the width.
An update's waits have no slack, so that a new one is a decision.
"""

import pytest
import torch

from asr_core.checkpoint import host_copies
from asr_core.checkpoint.writer import Writer
from asr_core.decoding import transducer as searches
from asr_core.inference import Recognizer
from asr_core.optim.optimization import Optimization
from asr_core.trainer import Trainer
from tests import support
from tests.inference.beeping import RATE, say
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.models.small_whisper import fine_tune_briefly
from tests.simulated_gpu.state import counting
from tests.speech import write_part
from tests.support import STREAMING, Run

ON_GPU = {"device": "cuda", "train__accelerate": "false", "train__max_steps": 2}
ON_GPU |= {"memory__preflight": False, "data__num_workers": 1}
FULL_DEPTH = {"model__layers": 12, "tokenizer__kind": "char"}
# Madam steps the weights of each shape together, so no two shapes may coincide by chance.
FULL_DEPTH |= {"model__hidden_dim": 80, "model__subsampling_channels": 12}


def check(name, counts, launches, waits):
    """With `pytest -s` this prints the figures of docs/design/gpu-status.md."""
    print(f"\n{name}: {counts.launches.total()} launches, {counts.waits.total()} waits")
    assert 0 < counts.launches.total() <= launches, counts.launches.most_common(8)
    assert counts.waits.total() <= waits, counts.waits


def test_an_update_with_ctc_and_attention_and_its_saves(tmp_path, corpus, counted):
    updates = counted(Trainer, "step")
    validations = counted(Trainer, "validate")
    saves = counted(Trainer, "save")
    options = {"+exp": "conformer", "model__decoder_layers": 6, "train__ema_decay": 0.9}
    run = Run(tmp_path, corpus, **ON_GPU, **FULL_DEPTH, **options)
    with pytest.MonkeyPatch.context() as patch:  # A save's count then includes its thread's work.
        start = Writer.start
        patch.setattr(Writer, "start", lambda x, *a, **k: (start(x, *a, **k), x.finish(int))[0])
        run.here(checkpoint__every_steps=1)
    check("CTC and attention", updates[1], launches=5000, waits=11)
    check("a validation", validations[0], launches=3300, waits=14)
    assert run.steps == [1, 2]
    check("a save in the background", saves[0], launches=6000, waits=50)
    check("the last save", saves[1], launches=6000, waits=50)


def test_an_update_of_a_streaming_transducer_with_two_views(tmp_path, counted):
    write_part(tmp_path / "train", [15.0, 15.2])  # 30 words, which are 90 characters
    write_part(tmp_path / "dev", [1.0], speaker=2)
    updates = counted(Trainer, "step")
    options = {"+exp": "transducer", "model__decoder_layers": 0, "model__joiner_dim": 24}
    options |= {"train__batch_seconds": 40, "data__speeds": "[1.0]"}
    Run(tmp_path, tmp_path, **ON_GPU, **FULL_DEPTH, **STREAMING, **options).here()
    check("a streaming transducer", updates[1], launches=7500, waits=19)
    assert updates[1].launches["_walk"] == 4  # the simple and the pruned loss of each view


def test_an_update_of_a_zipformer_and_of_scaled_adam(tmp_path, corpus, counted):
    updates = counted(Trainer, "step")
    steps = counted(Optimization, "step")
    options = {"+exp": "zipformer", "tokenizer__kind": "char", "model__joiner_dim": 24}
    # These give about as many different shapes as size M has.
    options |= {"model__zipformer__encoder_dim": "[12,16,24,32,24,16]"}
    options |= {"model__zipformer__feedforward_dim": "[28,44,60,92,60,44]"}
    options |= {"model__zipformer__encoder_unmasked_dim": "[12]"}
    options |= {"model__zipformer__num_encoder_layers": "[1]"}
    options |= {"model__zipformer__front_end_channels": "[2,4,6]", "train__batch_seconds": 3}
    Run(tmp_path, corpus, **ON_GPU, **options).here()
    check("a Zipformer", updates[1], launches=6200, waits=10)
    check("ScaledAdam", steps[1], launches=400, waits=1)


def test_an_update_of_wav2vec2(tmp_path, corpus, counted):
    updates = counted(Trainer, "step")
    options = {"model__pretrained": write_wav2vec2(tmp_path / "model", num_hidden_layers=12)}
    options |= {"features__kind": "waveform", "features__normalize": "none", "model__layer_drop": 0}
    Run(tmp_path, corpus, **ON_GPU, **options).here()
    check("wav2vec 2.0", updates[1], launches=1800, waits=15)


def test_an_update_of_whisper_with_adapters(tmp_path, counted):
    updates = counted(Trainer, "step")
    run = fine_tune_briefly(tmp_path, tmp_path, model__lora_rank=2, **ON_GPU).here()
    assert run.column("micro_batches")[1] > 1
    check("Whisper", updates[1], launches=2250, waits=2)


def test_an_utterance_more_costs_pretraining_one_launch(tmp_path, counted):
    write_part(tmp_path / "train", [2.1] * 24)
    write_part(tmp_path / "dev", [2.1], speaker=2)
    updates = counted(Trainer, "step")
    for count in (4, 24):
        options = {"train__batch_seconds": 2.1 * count + 0.1, "model__layer_drop": 0}
        support.pretraining(tmp_path / str(count), tmp_path, **ON_GPU, **options).here()
    check("pretraining", updates[3], launches=updates[1].launches.total() + 20, waits=7)


def test_the_beam_search_waits_once_a_frame_and_the_greedy_one_once(transducer, monkeypatch):
    calls = []

    def advance(model, encoding, beams, search=searches.advance):
        with counting() as counts:
            search(model, encoding, beams)
        frames = int(encoding.lengths.max())
        calls.append(counts.waits.total() / frames)
        check(f"beam search of {frames} frames", counts, launches=30 * frames, waits=frames)
        with counting() as counts:
            searches.greedy_search(model, encoding)
        check("greedy search", counts, launches=30 * frames, waits=2)

    monkeypatch.setattr(searches, "advance", advance)
    recognizer = Recognizer(transducer.exp_dir, device="cuda", method="modified_beam")
    assert recognizer.recognize(say("DO RE MI FA"), RATE).text == "DO RE MI FA"
    assert calls == [1]


def test_copies_to_the_host_wait_once_for_each_full_buffer(monkeypatch):
    monkeypatch.setattr(host_copies, "_BUFFER_BYTES", 1024)
    torch.manual_seed(0)
    expected = {str(n): torch.randn(n % 5, 7).T for n in range(40)}
    expected |= {"large": torch.randn(300), "scalar": torch.tensor(3), "mask": torch.rand(9) > 0.5}
    tensors = {name: each.cuda() for name, each in expected.items()}
    tensors["host"] = expected["host"] = torch.randn(3).half()
    with counting() as counts:
        copies = host_copies.copy_to_host(tensors)
    torch.testing.assert_close(copies, expected, rtol=0, atol=0)
    assert counts.waits == {"synchronize": 3, "copy_": 1}
