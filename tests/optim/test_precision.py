from types import SimpleNamespace

import pytest
import torch
import yaml

from asr_core.errors import Refused
from asr_core.optim import precision
from asr_core.trainer import Trainer
from tests.support import Run


@pytest.fixture
def gpus(monkeypatch):
    """A group whose GPUs have bf16 in hardware, or else only emulate it."""

    def group(*native):
        def is_supported(including_emulation=True):
            return including_emulation or native[0]

        monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
        return SimpleNamespace(device=torch.device("cuda"), gather=lambda x: [x, *native[1:]])

    return group


@pytest.mark.parametrize(
    ("setting", "so_far", "native", "expected"),
    [
        ("auto", None, [True, True], "bf16"),
        ("auto", None, [True, False], "fp32"),
        ("auto", None, [False], "fp32"),
        ("auto", "fp32", [True], "fp32"),
        ("auto", "fp16", [True], "fp16"),
        ("fp32", "bf16", [True], "fp32"),
    ],
)
def test_auto_is_native_bf16_or_what_the_run_has_had(gpus, setting, so_far, native, expected):
    assert precision.for_training(setting, so_far, gpus(*native)) == expected


@pytest.mark.parametrize(("setting", "words"), [("bf16", "Ampere"), ("auto", "has had so far")])
def test_emulated_bf16_is_refused(gpus, setting, words):
    with pytest.raises(Refused, match=words):
        precision.for_training(setting, "bf16", gpus(False))


def test_only_a_model_trained_in_bf16_is_decoded_in_it_unasked(gpus):
    trained = ("bf16", "fp16", "fp32")
    assert [precision.for_decoding("auto", x, gpus(True)) for x in trained] == [
        "bf16",
        *["fp32"] * 2,
    ]
    assert precision.for_decoding("auto", "bf16", gpus(False)) == "fp32"
    assert precision.for_decoding("bf16", "fp32", gpus(True)) == "bf16"


def precision_of(run):
    return yaml.safe_load((run.checkpoint() / "config.yaml").read_text())["precision"]


def test_a_run_keeps_its_precision_until_told_otherwise_and_a_new_one_chooses(tmp_path, corpus):
    run = Run(tmp_path, corpus).here(precision="bf16", train__max_steps=1).here(train__max_steps=2)
    assert precision_of(run) == "bf16" and "precision:" not in run.output
    for key, expected in (("restore_file", "bf16"), ("finetune_from_model", "fp32")):
        other = Run(tmp_path / key, corpus, **{f"checkpoint__{key}": run.exp_dir})
        assert precision_of(other.here(train__max_steps=3)) == expected
    assert precision_of(run.here(precision="fp32", train__max_steps=3)) == "fp32"


def test_cudnn_attention_is_off_during_a_run_alone(tmp_path, corpus, monkeypatch):
    step = Trainer.step
    seen = []
    is_enabled = torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(Trainer, "step", lambda *x: seen.append(is_enabled()) or step(*x))
    Run(tmp_path, corpus).here(train__max_steps=1)
    assert seen == [False] and is_enabled()
