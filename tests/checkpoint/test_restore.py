"""Resets, restores and changed settings."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from asr_core.checkpoint.config import RESETS
from asr_core.storage import files
from tests.seams import train_with
from tests.support import assert_identical, edit
from tests.trainer.direct import DirectRun


def like(source, folder, **overrides):
    """Return a new run with the settings and the prepared data of `source`."""
    run = DirectRun(folder, None)
    run.overrides = source.overrides | {"exp_dir": run.exp_dir}
    run.overrides.setdefault("data.prepared_dir", source.folder / "data/prepared/librispeech")
    run.overrides |= {key.replace("__", "."): value for key, value in overrides.items()}
    return run


def assert_refused(run, pattern, **overrides):
    assert re.search(pattern, run.here(expect=2, **overrides).output), run.output


def resumed(tmp_path, source, **overrides):
    source.copy(tmp_path)
    return like(source, tmp_path, train__max_steps=9, **overrides)


@pytest.fixture(scope="module")
def source(tmp_path_factory, unbroken):
    """Past its first epoch, under Madam, Gloam and a loss scale that is not the first."""
    options = {"optim__name": "madam", "schedule__name": "gloam", "precision": "fp16"}
    run = like(unbroken, tmp_path_factory.mktemp("source"), optim__lr=0.2, **options).here()
    state = run.state(8) | {"loss_scale": {"value": 64.0, "good_updates": 3}}
    state["best"]["wer"] = {"value": 1.0, "step": 8}
    edit(run.checkpoint(8), "state.json", lambda path: files.write_json(path, state))
    return run


@pytest.mark.parametrize("resets", [(), *((name,) for name in RESETS), RESETS], ids="+".join)
def test_each_reset_drops_its_own_part_once_and_keeps_the_rest(tmp_path, source, resets):
    flags = [name in resets for name in RESETS]
    optimizer, schedule, data, meters = flags
    options = {f"checkpoint__{name}": flag for name, flag in zip(RESETS, flags, strict=True)}
    run = like(source, tmp_path, checkpoint__restore_file=source.checkpoint(8), **options)
    run.here(train__max_steps=9).here(train__max_steps=10)  # the second start only resumes
    before = source.state(8)
    after = run.state(10)
    state = run.tensors("optimizer")
    assert run.column("step") == [9, 10]

    assert int(state["ctc_output.weight/step"]) == (2 if optimizer else 10)
    old_target = source.tensors("optimizer")["ctc_output.weight/target_rms"]
    trained_rms = source.tensors()["ctc_output.weight"].square().mean().sqrt()
    assert abs(old_target - trained_rms) > 1e-4
    target = trained_rms if optimizer else old_target
    assert float(state["ctc_output.weight/target_rms"]) == pytest.approx(float(target), abs=1e-6)
    assert (after["loss_scale"]["value"] == 64) != optimizer

    if schedule:
        assert after["schedule"] == {"steps": 2, "epoch": 0}
    else:
        assert after["schedule"]["steps"] == 10
    assert run.column("lr")[0] == pytest.approx(0.2 / 200 * (1 if schedule else 9 * 0.85))
    assert (run.column("utterances") == source.column("utterances")[:2]) == data
    assert run.column("epoch")[0] == (0 if data else before["progress"]["epoch"])
    assert (after["best"]["wer"]["value"] == 1.0) != meters
    audio = sum(run.column("audio_seconds")) + (0 if meters else before["meters"]["audio_seconds"])
    assert after["meters"]["audio_seconds"] == pytest.approx(audio, abs=0.01)
    assert len(run.events("restore")[0]["reset"]) == sum(flags)
    assert run.events("resume")[0]["reset"] == []


def test_restore_file_goes_on_exactly_and_may_vanish_afterwards(tmp_path, unbroken):
    copy = shutil.copytree(unbroken.checkpoint(3), tmp_path / "copy")
    run = like(unbroken, tmp_path, checkpoint__restore_file=copy).here(train__max_steps=5)
    shutil.rmtree(copy)
    assert run.here().column("loss") == unbroken.column("loss")[3:]


def test_a_reset_in_place_happens_once(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, checkpoint__reset_optimizer=True).here()
    run.here(train__max_steps=11)
    assert int(run.tensors("optimizer")["norm.weight/step"]) == 3
    assert run.column("step") == list(range(1, 12))


def test_finetuning_takes_the_weights_and_their_tokenizer_once(tmp_path, unbroken, own_corpus):
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("DO", "SO", 1))
    run = like(unbroken, tmp_path, checkpoint__finetune_from_model=unbroken.exp_dir)
    run.overrides["data.corpus_dir"] = own_corpus
    assert "tokenizer lacks" in run.here(train__max_steps=1, optim__lr=0).output
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert run.here(train__max_steps=2).column("step") == [1, 2]
    assert len(run.events("finetune")) == 1
    original = (unbroken.checkpoint() / "tokenizer.model").read_bytes()
    assert (run.checkpoint() / "tokenizer.model").read_bytes() == original


@pytest.mark.parametrize("key", ["restore_file", "finetune_from_model"])
def test_step_never_goes_back_in_an_exp_dir(tmp_path, unbroken, key):
    run = resumed(tmp_path, unbroken)
    assert_refused(run, "never goes back", **{f"checkpoint__{key}": unbroken.checkpoint(3)})
    assert_refused(run, "no checkpoint at", **{f"checkpoint__{key}": tmp_path / "typo"})
    assert_identical(run, unbroken)


@pytest.mark.parametrize(
    ("change", "words", "flag"),
    [
        ({"train__batch_seconds": 5}, "train.batch_seconds: 8.0 -> 5.0", "reset_dataloader"),
        ({"seed": 1}, "seed: 42 -> 1", "reset_dataloader"),
        ({"data__max_seconds": 2}, "corpus", "reset_dataloader"),
        ({"tokenizer__kind": "bpe"}, "tokenizer", "partial_weights"),
        ({"features__normalize": "none"}, "features", "accept_model_change"),
        ({"model__layers": 2}, "blocks.1", "partial_weights"),
        ({"model__decoder_layers": 0}, "removed", "partial_weights"),
        ({"optim__name": "madam"}, "optim=adam", "reset_optimizer"),
    ],
)
def test_a_change_is_refused_with_the_flag_that_allows_it(tmp_path, unbroken, change, words, flag):
    run = resumed(tmp_path, unbroken, **change)
    assert_refused(run, f"{words}.*checkpoint.{flag}=true")
    assert_identical(run, unbroken)
    assert run.here(**{f"checkpoint__{flag}": True}).column("step") == list(range(1, 10))


def test_another_vocabulary_of_the_same_size_voids_its_layers(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, text__case="lower", checkpoint__partial_weights=True)
    run.here(checkpoint__reset_dataloader=True)
    state = run.tensors("optimizer")
    assert run.tensors()["ctc_output.weight"].shape == unbroken.tensors()["ctc_output.weight"].shape
    assert [int(state[f"{name}.weight/step"]) for name in ("ctc_output", "norm")] == [1, 9]


def test_a_missing_max_exp_avg_sq_is_repaired(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, optim__amsgrad=True).here()
    assert "max_exp_avg_sq" in run.events("repair")[0]["message"]
    old = unbroken.tensors("optimizer")
    new = run.tensors("optimizer")
    assert (new["norm.weight/max_exp_avg_sq"] >= old["norm.weight/exp_avg_sq"]).all()


@pytest.mark.parametrize("value", [None, torch.zeros(3)])
def test_optimizer_state_beyond_repair_is_refused_at_load(tmp_path, unbroken, value):
    run = resumed(tmp_path, unbroken)
    state = unbroken.tensors("optimizer")
    state = {k: v for k, v in (state | {"norm.bias/exp_avg": value}).items() if v is not None}
    edit(run.checkpoint(), "optimizer.safetensors", lambda path: save_file(state, path))
    assert_refused(run, r"norm\.bias/exp_avg.*reset_optimizer")


def test_state_follows_names_when_parameters_are_reordered(tmp_path, unbroken):
    def reorder(model):
        for block in model.blocks:
            block._modules = dict(reversed(block._modules.items()))

    run = like(unbroken, tmp_path, checkpoint__restore_file=unbroken.checkpoint(7))
    train_with(run, model=reorder)
    torch.testing.assert_close(run.tensors("optimizer"), unbroken.tensors("optimizer"))


def test_a_newer_format_is_refused(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken)
    (run.checkpoint() / "state.json").write_text(json.dumps({"format_version": 99}))
    assert_refused(run, r"version 99.*Upgrade")


def test_a_checkpoint_half_replaced_by_a_dying_writer_comes_back(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken)
    run.checkpoint(8).rename(run.exp_dir / "checkpoints/.step-00000008.replaced")
    assert run.here().events("resume")[0]["step"] == 8
