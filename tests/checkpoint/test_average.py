import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from asr_core.trainer import Validation
from tests.seams import train_with
from tests.support import RECIPE, asr
from tests.trainer.direct import DirectRun


def steps_in(folder):
    return [each["step"] for each in json.loads((folder / "state.json").read_text())["averaged"]]


def test_the_average_is_the_mean_and_records_its_inputs(tmp_path, unbroken, corpus):
    run = DirectRun.copy_of(unbroken, tmp_path)
    (run.checkpoint(7) / "model.safetensors").write_bytes(b"torn")
    assert "step-00000007 is damaged" in asr("average", run.exp_dir, "--last", 3)
    folder = run.exp_dir / "averages/last-3"
    inputs = [run.tensors(step=step) for step in (5, 6, 8)]
    expected = {key: torch.stack([x[key] for x in inputs]).mean(0) for key in inputs[0]}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected)
    assert steps_in(folder) == [5, 6, 8] and "steps 5, 6, 8" in asr("inspect", folder)
    DirectRun(tmp_path / "next", corpus, checkpoint__finetune_from_model=folder).here(
        train__max_steps=1
    )


def test_the_best_are_those_with_the_lowest_dev_wer_and_are_kept(tmp_path, corpus):
    correct_words = {1: 0, 2: 4, 3: 1, 4: 2, 5: 3, 6: 0}  # of each utterance, by step

    def predict(model, batch):
        return [" ".join(text.split()[: correct_words.get(batch.step)]) for text in batch.texts]

    options = {"decode__checkpoint": "best", "decode__average": 3, "checkpoint__keep_last": 1}
    run = DirectRun(tmp_path, corpus, train__max_steps=6, train__validate_every_steps=1, **options)
    train_with(run, build_validation=lambda data: Validation(predict))
    assert run.steps == [2, 4, 5, 6]
    asr("average", run.exp_dir, "--best", 3, "--output", tmp_path / "best")
    assert steps_in(tmp_path / "best") == [2, 4, 5]


def test_runs_are_told_apart_even_if_one_is_a_branch_of_the_other(tmp_path, unbroken, corpus):
    moved = DirectRun.copy_of(unbroken, tmp_path / "moved").here(train__max_steps=9)
    asr("average", unbroken.checkpoint(8), moved.checkpoint(9), "-o", tmp_path / "same")
    branch = DirectRun(tmp_path, corpus, checkpoint__restore_file=unbroken.checkpoint(7)).here()
    pair = unbroken.checkpoint(7), branch.checkpoint(8)
    assert "another run" in asr("average", *pair, "-o", tmp_path / "mixed", expect=2)
    assert not (tmp_path / "mixed").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["exp", "--last", 9], "only 8 checkpoints"),
        (["exp", "--last", 0], "above 0"),
        (["exp"], "--last N"),
        (["nowhere", "--last", 1], "no checkpoint"),
        (["exp", "exp"], "one of two at step 8"),
        (["exp", "--last", 2, "-o", "exp/checkpoints/step-00000001"], "in use"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, unbroken, monkeypatch, arguments, words):
    DirectRun.copy_of(unbroken, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert words in asr("average", *arguments, expect=2)


def test_a_run_that_is_named_among_checkpoints_has_its_damage_reported(tmp_path, unbroken):
    run = DirectRun.copy_of(unbroken, tmp_path)
    (run.checkpoint(8) / "model.safetensors").write_bytes(b"torn")
    printed = asr("average", run.checkpoint(5), run.exp_dir)
    assert "step-00000008 is damaged" in printed and "steps 5, 7" in printed


def test_checkpoints_from_before_an_accepted_change_are_not_averaged_in(tmp_path, unbroken):
    fork = shutil.copytree(RECIPE, tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))
    (fork / "model.py").write_text((fork / "model.py").read_text().replace("0.5 *", "2 *"))
    run = DirectRun.copy_of(unbroken, tmp_path)
    run.here(recipe=fork, train__max_steps=10, checkpoint__accept_model_change=True)
    assert "only 2 checkpoints" in asr("average", run.exp_dir, "--last=3", expect=2)
    assert "model was changed" in asr("average", run.checkpoint(8), run.checkpoint(9), expect=2)
    run.here("decode.py", recipe=fork, decode__average=3)
    assert run.result("greedy")["averaged_steps"] == [9, 10]
