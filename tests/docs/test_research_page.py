"""Each section of docs/guides/research.md, applied as it is written to a copy of a recipe."""

import shlex
import shutil
import statistics

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asr_core.losses import Metric
from asr_core.trainer import Validation
from tests.docs.pages import DOCS, apply_edit, find_blocks
from tests.seams import train_with
from tests.support import Run, asr, assert_identical

PAGE = (DOCS / "guides/research.md").read_text()
SECTIONS = dict(each.split("\n", 1) for each in PAGE.split("\n## ")[1:])


def apply(title, fork):
    """Make the section's edits; return its command's script and overrides."""
    asr("new", "librispeech", fork)
    for block in find_blocks(SECTIONS[title]):
        if block.language == "sh":
            _, script, *overrides = shlex.split(block.text.replace("\\\n", ""))
        else:
            apply_edit(block, fork)
    # The tests have a corpus of their own.
    return fork / script, [x for x in overrides if not x.startswith(("data.", "+exp"))]


def survives_kill_9(title, folder, corpus, **options):
    script, overrides = apply(title, folder / "mine")
    options |= {"checkpoint__every_steps": 3, "train__validate_every_steps": 3}
    options = {"train__batch_seconds": 4} | options
    run, reference = (Run(folder / name, corpus, **options) for name in ("run", "reference"))
    run.killed_and_resumed(*overrides, script=script, after=3)
    reference.train(*overrides, script=script, train__max_steps=len(run.metrics))
    assert_identical(run, reference)
    assert run.state()["dev"] == reference.state()["dev"]
    return run


def curve(run, tag):
    return [
        x.value for x in EventAccumulator(str(run.exp_dir / "tensorboard")).Reload().Scalars(tag)
    ]


def test_an_intermediate_ctc_loss_has_its_own_curve(tmp_path, corpus):
    run = survives_kill_9("Add a loss", tmp_path, corpus, model__layers=2)
    for line in run.metrics:
        mixed = 0.7 * line["ctc_loss"] + 0.3 * line["attention_loss"] + 0.5 * line["middle_loss"]
        assert line["loss"] == pytest.approx(mixed) and line["middle_loss"] != line["ctc_loss"]
    assert curve(run, "train/middle_loss") == pytest.approx(run.column("middle_loss"))
    assert curve(run, "dev/middle_loss")[-1] == pytest.approx(run.state()["dev"]["middle_loss"])


def test_a_plateau_halves_the_learning_rate(tmp_path, corpus):
    run = survives_kill_9("Act on a validation", tmp_path, corpus, optim__lr=1e-9)
    assert run.column("lr")[5:7] == pytest.approx([6e-11, 3.5e-11], abs=0, rel=1e-6)


def test_an_optimizer_with_matrices_of_its_own(tmp_path, corpus):
    run = survives_kill_9("Your own optimizer", tmp_path, corpus, distributed__nproc=2)
    assert run.tensors("optimizer")["norm.weight/rows"].shape == (16, 16)
    assert "Shampoo: rows" in asr("inspect", run.checkpoint())


def test_two_optimizers_under_a_schedule_in_python(tmp_path, corpus):
    title = "Two optimizers, and your own schedule"
    run = survives_kill_9(title, tmp_path, corpus, train__batch_seconds=8)  # into a second epoch
    expected = [1e-2 * x["step"] / 200 * 0.9 ** x["epoch"] for x in run.metrics]
    assert run.column("lr") == pytest.approx(expected) and run.metrics[-1]["epoch"] > 0
    assert {"ctc_output.weight/momentum_buffer", "ctc_output.bias/exp_avg"} <= set(
        run.tensors("optimizer")
    )


def test_distillation_from_a_frozen_teacher(tmp_path, corpus, unbroken):
    for name in ("run", "reference"):
        shutil.copytree(unbroken.exp_dir, tmp_path / name / "exp" / "teacher")
    run = survives_kill_9("Knowledge distillation from a frozen teacher", tmp_path, corpus, seed=1)
    teacher = {f"teacher/{name}": tensor for name, tensor in unbroken.tensors().items()}
    torch.testing.assert_close(run.tensors("extra"), teacher, rtol=0, atol=0)
    assert min(run.column("teacher_loss")) > 0


def test_state_that_follows_the_updates(tmp_path, corpus):
    run = survives_kill_9("State that changes", tmp_path, corpus, distributed__nproc=2)
    earlier, last = (run.tensors("extra", step)["prior/probs"] for step in run.steps[-2:])
    assert not earlier.equal(last) and float(last.sum()) == pytest.approx(1)
    assert 0 < run.metrics[0]["blank"] < 1 and "probs" not in run.metrics[0]


def test_a_speaker_classifier_without_a_tokenizer_is_ranked_by_accuracy(tmp_path, speakers):
    options = {"optim__lr": 1e-2, "schedule__warmup_steps": 5, "features__normalize": "none"}
    options |= {
        "checkpoint__keep_last": 1,
        "model__shallow_start": False,
        "train__batch_seconds": 8,
    }
    run = survives_kill_9("A model that is no recogniser", tmp_path, speakers, **options)
    script = tmp_path / "mine/speakers.py"
    run.train("train.best_by=accuracy", script=script, train__max_steps=len(run.metrics) + 33)
    scores = {each["step"]: each["accuracy"] for each in run.events("validation")}
    best = max(scores, key=scores.get)
    assert scores[best] == 1 > min(scores.values()) and run.steps == [best, len(run.metrics)]
    assert (
        run.status["best_score"] == 1
        and f"Best accuracy on dev: 1.0000 at step {best}" in run.output
    )
    assert not list(run.exp_dir.glob("**/tokenizer*"))
    assert f"accuracy 1.0000 at step {best}" in asr("report", run.exp_dir, "-o", tmp_path / "x.png")
    assert f"step-{best:08d}  whole, dev accuracy 1.0000" in asr("inspect", run.exp_dir)
    assert f"steps {best} in" in asr("average", run.exp_dir, "--best", 1)
    refused = Run(tmp_path / "refused", speakers).train(script=script, expect=2)
    assert "train.best_by=wer" in refused.output and "loss, accuracy" in refused.output
    assert not refused.metrics


def test_a_validation_of_your_own(tmp_path, corpus):
    scope = {"statistics": statistics, "Metric": Metric, "Validation": Validation}
    (block,) = find_blocks(SECTIONS["A validation of your own"])
    exec(block.text, scope)
    run = Run(tmp_path, corpus, train__max_steps=1, train__best_by="median_rate")
    train_with(run, build_validation=scope["build_validation"])
    assert 4 < run.status["best_score"] < 6  # 25 frames and two words of two letters a second
