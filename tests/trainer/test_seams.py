"""A recipe's own state, metrics, validation and rules. tests/optim has its optimizers."""

import math

import pytest
import torch
from torch import nn

from asr_core.losses import Loss, Metric
from asr_core.trainer import Validation
from tests.seams import train_with
from tests.speech import audio_of
from tests.support import assert_same_objective
from tests.trainer.direct import DirectRun


class Memory:
    """Plain values, and a tensor that grows."""

    def __init__(self):
        self.losses = torch.zeros(0)
        self.lowest = (math.inf, None)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def remember(trainer, metrics):
    memory = trainer.state["memory"]
    memory.losses = torch.cat([memory.losses, torch.tensor([metrics["loss"]])])
    memory.lowest = min(memory.lowest, (metrics["loss"], metrics["step"]))


def by_memory(loss, model, batch, memory):
    loss.total = loss.total / (1 + min(1, memory.lowest[0]) + memory.losses.sum())
    loss.metrics = {"seconds": Metric(batch.durations.sum(), len(batch.ids))}
    if long := int((batch.durations > 2).sum()):
        loss.metrics["long"] = Metric(float(batch.durations[batch.durations > 2].sum()), long)


STATEFUL = {"build_state": lambda model: {"memory": Memory()}, "after_step": remember}


@pytest.fixture(scope="module")
def stateful(tmp_path_factory, corpus):
    run = DirectRun(tmp_path_factory.mktemp("stateful"), corpus, model__dropout=0)
    return train_with(run, loss=by_memory, **STATEFUL)


def test_a_metric_is_the_mean_over_the_whole_update_and_over_the_dev_set(stateful):
    for line in stateful.metrics:
        assert line["seconds"] == pytest.approx(
            line["audio_seconds"] / len(line["utterances"]), 1e-3
        )
    assert {"long" in line for line in stateful.metrics} == {True, False}
    dev = stateful.state()["dev"]
    assert (dev["seconds"], dev["long"]) == pytest.approx((1.6, 2.2))


def test_state_and_metrics_come_through_ooms_and_a_stop(tmp_path, corpus, stateful):
    def short_of_memory(loss, model, batch, memory):
        if len(batch.ids) > 2:
            torch.empty(1 << 60, dtype=torch.uint8)
        by_memory(loss, model, batch, memory)

    run = DirectRun(tmp_path, corpus, model__dropout=0)
    train_with(run, loss=short_of_memory, overrides={"train__max_steps": 3}, **STATEFUL)
    train_with(run, loss=short_of_memory, **STATEFUL)
    assert run.events("oom") and len(run.tensors("extra")["memory/losses"]) == 8
    assert_same_objective(run, stateful)
    assert run.column("seconds") == pytest.approx(stateful.column("seconds"))
    assert run.state()["dev"] == pytest.approx(stateful.state()["dev"], rel=1e-4)


@pytest.mark.parametrize(
    ("flag", "count"), [("reset_optimizer", 1), ("reset_meters", 9), ("reset_lr_scheduler", 9)]
)
def test_state_goes_with_the_optimizers(tmp_path, stateful, flag, count):
    overrides = {"train__max_steps": 9, f"checkpoint__{flag}": True}
    run = train_with(
        DirectRun.copy_of(stateful, tmp_path), loss=by_memory, overrides=overrides, **STATEFUL
    )
    assert len(run.tensors("extra")["memory/losses"]) == count


def test_state_is_built_from_the_restored_weights_and_a_misfit_is_refused(tmp_path, unbroken):
    def build(model):
        return {"anchor": nn.ParameterList([model.norm.bias.detach().clone()])}

    run = train_with(
        DirectRun.copy_of(unbroken, tmp_path), build_state=build, overrides={"train__max_steps": 9}
    )
    assert "anchor starts fresh" in run.output and "anchor" not in run.events("resume")[-1]["kept"]
    assert run.tensors("extra")["anchor/0"].equal(unbroken.tensors()["norm.bias"])
    train_with(run, build_state=lambda _: {"anchor": nn.Linear(1, 1)}, expect=2)
    assert "state of anchor" in run.output and "reset_optimizer" in run.output
    assert "anchor is dropped" in run.here(train__max_steps=10).output


@pytest.mark.parametrize(
    "change",
    [
        lambda memory: setattr(memory, "lowest", (0, memory.lowest)),
        lambda memory: memory.losses.add_(1),
        lambda memory: setattr(memory, "losses", memory.losses + 1),
    ],
)
def test_a_loss_that_changes_state_is_caught_before_anything_is_saved(tmp_path, corpus, change):
    def loss(loss, model, batch, memory):
        if batch.step == 3:
            change(memory)

    run = DirectRun(tmp_path, corpus, checkpoint__every_steps=1)
    train_with(run, loss=loss, expect=1, **STATEFUL)
    assert "The state memory has changed" in run.output
    assert run.steps == run.column("step") == [1, 2]


@pytest.mark.parametrize(
    ("seams", "words"),
    [
        ({"loss": lambda x, *_: x.metrics.update(lr=Metric(1))}, "have a lr of their own"),
        ({"loss": lambda x, *_: x.metrics.update(ctc_loss=Metric(1))}, "named ctc_loss already"),
        ({"loss": lambda x, *_: x.metrics.update(mine=0.5)}, "must be Metric(total, count)"),
        ({"build_state": lambda model: {"x": 3}}, "state_dict and load_state_dict"),
        ({"overrides": {"train__best_by": "werr"}}, "loss, ctc_loss, attention_loss, wer, cer"),
    ],
)
def test_a_mistake_is_refused_before_the_first_update(tmp_path, corpus, seams, words):
    run = train_with(DirectRun(tmp_path, corpus), expect=2, **seams)
    assert words in run.output and not run.metrics


def test_a_recipes_own_metric_may_be_named_accelerated(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__max_steps=1)
    train_with(run, loss=lambda x, *_: x.metrics.update(accelerated=Metric(3, 4)))
    assert run.column("accelerated") == [0.75]


def test_own_validation_sees_every_utterance_and_ranks_the_checkpoints(tmp_path, own_corpus):
    path = audio_of(own_corpus, "2-1-0003")
    seen = []
    wanted = iter([0, 5, 9, 2, math.nan, 1, 3])
    path.write_bytes(path.read_bytes()[:5000])

    def score(predictions):
        seen.append(predictions)
        return {"merit": Metric(next(wanted), higher_is_better=True)}

    own = Validation(lambda model, batch: batch.durations[:, None].repeat(1, 2), score)
    run = DirectRun(tmp_path, own_corpus, train__best_by="merit", train__validate_every_steps=2)
    run.overrides |= {"checkpoint.keep_last": 1, "checkpoint.keep_best": 2}
    train_with(run, build_validation=lambda data: own)  # the first score is that of a trial
    assert (
        run.steps == [2, 4, 8] and run.status["best_score"] == 9 and run.status["best_wer"] is None
    )
    assert [x.id for x in seen[0]] == [f"2-1-000{n}" for n in range(5)]
    outputs = [None if x.problem else float(x.output[1]) for x in seen[0]]
    assert outputs == pytest.approx([1, 1.3, 1.6, None, 2.2])
    assert path.name in seen[0][3].problem and seen[0][3].speaker == "2"
    run.overrides |= {"train.max_steps": 10, "checkpoint.reset_meters": True}
    train_with(run, build_validation=lambda data: own)
    assert run.steps == [10] and run.status["best_score"] == 3


def test_best_by_may_change_in_the_middle_of_a_run(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__validate_every_steps=2, checkpoint__keep_last=1)
    assert run.here().steps == [2, 8]  # the WER stays at 100
    run.here(train__max_steps=10, train__best_by="loss")
    assert run.steps == [10] and run.status["best_score"] == run.state()["dev"]["loss"]


def test_a_model_without_ctc_says_what_it_can_align_and_what_that_costs(tmp_path, own_corpus):
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("0009", "0009" + " DO" * 50))
    sizes = []

    def edit(model):
        model.has_ctc = False
        model.frames_needed = lambda tokens, repeats: torch.where(tokens < 7, 99, 1)
        model.utterance_cost = lambda seconds, characters: 10 - seconds

    def loss(_, model, batch):
        if not batch.is_probe and model.training:
            sizes.append(batch.durations.tolist())
        return Loss(
            model(batch.features, batch.feature_lengths).hidden.square().sum(), len(batch.ids)
        )

    texts = Validation(lambda model, batch: [text.rpartition(" ")[0] for text in batch.texts])
    run = DirectRun(
        tmp_path, own_corpus, train__max_steps=None, train__max_epochs=1, train__max_set_aside=0.5
    )
    train_with(run, model=edit, loss=loss, build_validation=lambda data: texts)
    lost = {each["utterance"] for each in run.events("set_aside")}
    assert lost == {f"1-1-000{n}" for n in range(9)}  # those of two words, and not the wordy one
    assert all(each == sorted(each) for each in sizes) and max(map(len, sizes)) > 2
    assert run.state()["dev"]["wer"] == pytest.approx(100 * 5 / 14)
