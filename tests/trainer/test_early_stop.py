import os
import shutil
import signal

import pytest
import torch

import asr_core.trainer
from asr_core.trainer import Trainer, start_training
from tests.support import RECIPE, Run, assert_identical
from tests.trainer.direct import DirectRun

# At this rate the WER stays at that of the first validation.
STALLING = {"optim__lr": 1e-9, "train__validate_every_steps": 2, "train__max_steps": 50}
LOOP = """\
            trainer.step(update)
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                trainer.save()
"""
# It halves the rate at each validation, and leaves at the third. It is careless, too: it counts
# turns in which no step is made, and saves before it breaks.
REACTING_LOOP = """\
            trainer.step(update)
            trainer.state["counts"].turns += 1
            if trainer.validation_due:
                trainer.validate()
                trainer.state["counts"].validations += 1
            if trainer.checkpoint_due:
                trainer.save()
            if trainer.state["counts"].validations == 3:
                break
"""


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.zeros(()))
        self.register_buffer("validations", torch.zeros(()))


@pytest.fixture(scope="module")
def stalled(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("stalled")
    return DirectRun(folder, corpus, **STALLING, train__patience=2).here()


def test_patience_ends_a_run_for_good_unless_it_is_raised(tmp_path, stalled):
    assert [event["step"] for event in stalled.events("validation")] == [2, 4, 6]
    assert stalled.steps[-1] == stalled.status["step"] == 6 and stalled.status["stopped_early"]
    assert "raise train.patience" in stalled.status["shortfall"]
    run = DirectRun.copy_of(stalled, tmp_path).here(train__max_steps=60)
    assert "Raise train.patience" in run.output and run.column("step")[-1] == 6
    assert run.here(train__patience=3).steps[-1] == 8


def test_an_early_stop_comes_at_the_same_step_after_kills(tmp_path, corpus, stalled):
    run = Run(tmp_path, corpus, **STALLING, train__patience=2, checkpoint__every_steps=1)
    run.overrides["checkpoint.background"] = False
    run.train(faults=[{"at": "validation", "do": "kill", "step": 6}], expect=None)
    assert run.steps[-1] == 5
    del run.overrides["train.patience"]
    assert_identical(run.here(), stalled)


@pytest.mark.parametrize("change", [{"checkpoint__reset_meters": True}, {"train__best_by": "cer"}])
def test_patience_counts_anew_for_another_best_score(tmp_path, stalled, change):
    run = DirectRun.copy_of(stalled, tmp_path).here(**change)
    assert run.steps[-1] >= 10 and run.state()["progress"]["stalls"] == 2


def test_a_better_score_renews_the_patience(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__patience=1, train__best_by="loss", train__max_steps=4)
    run.here(train__validate_every_steps=1, optim__lr=1e-2, schedule__warmup_steps=1)
    assert run.steps[-1] == 4 and not run.status["stopped_early"]


@pytest.fixture(scope="module")
def reacting_recipe(tmp_path_factory):
    folder = shutil.copytree(RECIPE, tmp_path_factory.mktemp("recipe") / "librispeech")
    script = folder / "train.py"
    assert LOOP in script.read_text()
    script.write_text(script.read_text().replace(LOOP, REACTING_LOOP))
    return folder


def react(run, recipe, expect=0, **overrides):
    counts = Counts()

    def start(cfg, build_loss, **arguments):
        arguments["build_loss"] = lambda data: lambda *given, counts: build_loss(data)(*given)
        arguments["build_state"] = lambda _: {"counts": counts}
        arguments["schedule"] = lambda *_: 0.5 ** float(counts.validations)
        return start_training(cfg, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asr_core.trainer, "start_training", start)
        overrides |= {"train__validate_every_steps": 2, "checkpoint__every_steps": 2}
        return run.here(recipe=recipe, expect=expect, **overrides)


@pytest.fixture(scope="module")
def reacted(tmp_path_factory, corpus, reacting_recipe):
    return react(DirectRun(tmp_path_factory.mktemp("reacted"), corpus), reacting_recipe)


def test_a_break_finishes_the_run_until_its_record_is_deleted(tmp_path, reacted, reacting_recipe):
    assert reacted.column("lr") == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4, 2.5e-4])
    assert (reacted.status["status"], reacted.status["step"]) == ("finished", 6)
    assert reacted.tensors("extra") == {"counts/turns": 6, "counts/validations": 3}
    run = react(DirectRun.copy_of(reacted, tmp_path), reacting_recipe)
    assert "already finished" in run.output and run.column("step")[-1] == 6
    (run.exp_dir / "early_stop.json").unlink()
    assert react(run, reacting_recipe).steps[-1] == 7

    restart = {"checkpoint__finetune_from_model": reacted.exp_dir}
    shutil.rmtree(run.exp_dir / "checkpoints")
    assert run.here(**restart).here(**restart, train__max_steps=9).steps[-1] == 9


def test_the_loop_acts_on_a_validation_that_a_stop_has_interrupted(
    tmp_path, corpus, reacted, reacting_recipe, monkeypatch
):
    def validate(trainer, original=Trainer.validate):
        if trainer._progress.step in stops:
            stops.remove(trainer._progress.step)
            os.kill(os.getpid(), signal.SIGTERM)
        return original(trainer)

    stops = [2, 6]
    monkeypatch.setattr(Trainer, "validate", validate)
    run = DirectRun(tmp_path, corpus)
    for step in tuple(stops):
        assert react(run, reacting_recipe, expect=75).steps[-1] == step
        assert run.state()["dev"] is None
    assert_identical(react(run, reacting_recipe), reacted)
