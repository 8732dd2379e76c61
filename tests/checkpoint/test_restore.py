"""Resets, restores and changed settings. These runs share this process, to be quick."""

import itertools
import json
import logging
import shutil

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import save_file

from asr_core.checkpoint.config import RESETS
from asr_core.errors import Refused
from asr_core.storage import files
from tests.support import Run, assert_identical, edit, load_recipe

recipe = load_recipe("librispeech")


class LocalRun(Run):
    """The settings of `source`, changed by overrides, trained in this process."""

    def __init__(self, folder, source, **overrides):
        super().__init__(folder, None)
        self._base = yaml.safe_load((source.exp_dir / "config.yaml").read_text())
        self.overrides = {"exp_dir": self.exp_dir, "distributed.threads": 1}
        self.overrides |= {key.replace("__", "."): value for key, value in overrides.items()}

    def train(self, **overrides):
        changes = OmegaConf.from_dotlist(self.arguments(**overrides))
        merged = OmegaConf.merge(OmegaConf.structured(recipe.Config), self._base, changes)
        recipe.train(OmegaConf.to_object(merged))
        return self


def resumed(tmp_path, source, **overrides):
    source.copy(tmp_path)
    return LocalRun(tmp_path, source, train__max_steps=9, **overrides)


@pytest.fixture(scope="module")
def source(tmp_path_factory, unbroken):
    """Past its first epoch, under Madam, Gloam and a loss scale that is not the first."""
    options = {"optim__name": "madam", "schedule__name": "gloam", "precision": "fp16"}
    run = LocalRun(tmp_path_factory.mktemp("source"), unbroken, optim__lr=0.2, **options).train()
    state = run.state(8) | {"loss_scale": {"value": 64.0, "good_updates": 3}}
    state["best"]["wer"] = {"value": 1.0, "step": 8}
    edit(run.checkpoint(8), "state.json", lambda path: files.write_json(path, state))
    return run


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_each_reset_drops_its_own_part_once_and_keeps_the_rest(tmp_path, source, flags):
    optimizer, schedule, data, meters = flags
    options = {f"checkpoint__{name}": flag for name, flag in zip(RESETS, flags, strict=True)}
    run = LocalRun(tmp_path, source, checkpoint__restore_file=source.checkpoint(8), **options)
    run.train(train__max_steps=9).train(train__max_steps=10)  # the second start only resumes
    before, after, state = source.state(8), run.state(10), run.tensors("optimizer")
    assert run.column("step") == [9, 10]

    assert int(state["ctc_output.weight/step"]) == (2 if optimizer else 10)
    old_target = source.tensors("optimizer")["ctc_output.weight/target_rms"]
    trained_rms = source.tensors()["ctc_output.weight"].square().mean().sqrt()
    assert abs(old_target - trained_rms) > 1e-4
    target = trained_rms if optimizer else old_target
    assert float(state["ctc_output.weight/target_rms"]) == pytest.approx(float(target), abs=1e-6)
    assert (after["loss_scale"]["value"] == 64) != optimizer

    assert (
        after["schedule"] == {"steps": 2, "epoch": 0}
        if schedule
        else after["schedule"]["steps"] == 10
    )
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
    run = LocalRun(tmp_path, unbroken, checkpoint__restore_file=copy).train(train__max_steps=5)
    shutil.rmtree(copy)
    assert run.train().column("loss") == unbroken.column("loss")[3:]


def test_a_reset_in_place_happens_once(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, checkpoint__reset_optimizer=True).train()
    run.train(train__max_steps=11)
    assert int(run.tensors("optimizer")["norm.weight/step"]) == 3
    assert run.column("step") == list(range(1, 12))


def test_finetuning_takes_the_weights_and_their_tokenizer_once(
    tmp_path, unbroken, own_corpus, caplog
):
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("DO", "SO", 1))
    run = LocalRun(tmp_path, unbroken, checkpoint__finetune_from_model=unbroken.exp_dir)
    run.overrides["data.corpus_dir"] = own_corpus
    with caplog.at_level(logging.WARNING):
        run.train(train__max_steps=1, optim__lr=0)
    assert "tokenizer lacks" in caplog.text
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert run.train(train__max_steps=2).column("step") == [1, 2]
    assert len(run.events("finetune")) == 1
    for each in (run, unbroken):
        assert (each.checkpoint() / "tokenizer.model").read_bytes() == (
            unbroken.checkpoint(1) / "tokenizer.model"
        ).read_bytes()


@pytest.mark.parametrize("key", ["restore_file", "finetune_from_model"])
def test_step_never_goes_back_in_an_exp_dir(tmp_path, unbroken, key):
    run = resumed(tmp_path, unbroken)
    with pytest.raises(Refused, match="never goes back"):
        run.train(**{f"checkpoint__{key}": unbroken.checkpoint(3)})
    with pytest.raises(Refused, match="no checkpoint at"):
        run.train(**{f"checkpoint__{key}": tmp_path / "typo"})
    assert_identical(run, unbroken)


@pytest.mark.parametrize(
    ("change", "words", "flag"),
    [
        ({"train__batch_seconds": 5}, "train.batch_seconds: 8.0 -> 5.0", "reset_dataloader"),
        ({"seed": 1}, "seed: 42 -> 1", "reset_dataloader"),
        ({"data__max_seconds": 2}, "corpus", "reset_dataloader"),
        ({"tokenizer__kind": "bpe"}, "tokenizer", "partial_weights"),
        ({"features__normalize": "none"}, "features", "accept_model_change"),
        ({"model__layers": 3}, "blocks.2", "partial_weights"),
        ({"model__decoder_layers": 0}, "removed", "partial_weights"),
        ({"optim__name": "madam"}, "optim=adam", "reset_optimizer"),
    ],
)
def test_a_change_is_refused_with_the_flag_that_allows_it(tmp_path, unbroken, change, words, flag):
    run = resumed(tmp_path, unbroken, **change)
    with pytest.raises(Refused, match=f"{words}.*checkpoint.{flag}=true"):
        run.train()
    assert_identical(run, unbroken)
    assert run.train(**{f"checkpoint__{flag}": True}).column("step") == list(range(1, 10))


def test_another_vocabulary_of_the_same_size_voids_its_layers(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, text__case="lower", checkpoint__partial_weights=True)
    run.train(checkpoint__reset_dataloader=True)
    state = run.tensors("optimizer")
    assert run.tensors()["ctc_output.weight"].shape == unbroken.tensors()["ctc_output.weight"].shape
    assert [int(state[f"{name}.weight/step"]) for name in ("ctc_output", "norm")] == [1, 9]


def test_a_missing_max_exp_avg_sq_is_repaired(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken, optim__amsgrad=True).train()
    assert "max_exp_avg_sq" in run.events("repair")[0]["message"]
    old, new = unbroken.tensors("optimizer"), run.tensors("optimizer")
    assert (new["norm.weight/max_exp_avg_sq"] >= old["norm.weight/exp_avg_sq"]).all()


@pytest.mark.parametrize("value", [None, torch.zeros(3)])
def test_optimizer_state_beyond_repair_is_refused_at_load(tmp_path, unbroken, value):
    run, state = resumed(tmp_path, unbroken), unbroken.tensors("optimizer")
    state = {k: v for k, v in (state | {"norm.bias/exp_avg": value}).items() if v is not None}
    edit(run.checkpoint(), "optimizer.safetensors", lambda path: save_file(state, path))
    with pytest.raises(Refused, match=r"norm\.bias/exp_avg.*reset_optimizer"):
        run.train()


def test_state_follows_names_when_parameters_are_reordered(tmp_path, unbroken, monkeypatch):
    def reordered(*arguments, build=recipe.build_model):
        model = build(*arguments)
        for block in model.blocks:
            block._modules = dict(reversed(block._modules.items()))
        return model

    monkeypatch.setattr(recipe, "build_model", reordered)
    run = LocalRun(tmp_path, unbroken, checkpoint__restore_file=unbroken.checkpoint(7)).train()
    torch.testing.assert_close(run.tensors("optimizer"), unbroken.tensors("optimizer"))


def test_a_newer_format_is_refused(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken)
    (run.checkpoint() / "state.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(Refused, match=r"version 99.*Upgrade"):
        run.train()


def test_a_checkpoint_half_replaced_by_a_dying_writer_comes_back(tmp_path, unbroken):
    run = resumed(tmp_path, unbroken)
    run.checkpoint(8).rename(run.exp_dir / "checkpoints/.step-00000008.replaced")
    assert run.train().events("resume")[0]["step"] == 8
