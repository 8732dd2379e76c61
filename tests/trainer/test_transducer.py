"""Whole runs with a transducer, two views and drawn chunks, for which the trainer has no branch."""

import pytest

from asr_core.layers import Chunking
from tests.inference.beeping import melodies, record
from tests.support import (
    STREAMING,
    TRANSDUCER,
    TWO_VIEWS,
    Run,
    asr,
    assert_identical,
    assert_same_objective,
)

EXACT = {"model__dropout": 0, "train__max_steps": 5, "data__spec_augment__time_warp": 10}


def test_the_updates_are_the_same_whole_split_and_on_two_ranks(tmp_path, corpus, monkeypatch):
    drawn = set()
    draw = Chunking.chunks
    monkeypatch.setattr(Chunking, "chunks", lambda *x: (y := draw(*x), drawn.add(y))[0])
    options = TRANSDUCER | STREAMING | EXACT
    whole, split, shared = (Run(tmp_path / name, corpus, **options) for name in "abc")
    assert set(whole.here().column("micro_batches")) == {1} and len(drawn) > 3
    assert max(split.here(train__micro_batch_seconds=2).column("micro_batches")) > 3
    assert_same_objective(split, whole)
    assert_same_objective(shared.train(distributed__nproc=2), whole)
    for line in whole.metrics:
        warmth = min(1, line["step"] / 4)
        mixed = (1 - warmth / 2) * line["simple_loss"] + (0.1 + 0.9 * warmth) * line["pruned_loss"]
        mixed += 0.2 * line["ctc_loss"] + 0.5 * warmth * line["consistency_loss"]
        assert line["loss"] == pytest.approx(mixed) and line["consistency_loss"] > 0


def test_the_accelerated_path_makes_the_same_updates(tmp_path, corpus):
    plain, fast = (Run(tmp_path / name, corpus, **TRANSDUCER | EXACT) for name in "ab")
    assert all(fast.here(train__accelerate="true").column("accelerated"))
    assert "features from the device" in fast.output
    assert_same_objective(fast, plain.here())
    streaming = Run(tmp_path / "c", corpus, train__accelerate="true", **STREAMING)
    assert "no mask for model.streaming" in streaming.here(expect=2).output


def test_with_muon_and_dropout_it_resumes_exactly(tmp_path, corpus):
    options = TRANSDUCER | STREAMING | {"optim": "muon", "train__max_steps": 4}
    run, unbroken = (Run(tmp_path / name, corpus, **options) for name in "ab")
    assert_identical(run.here(train__max_steps=2).here(), unbroken.here())


def test_ctc_alone_can_have_two_views_and_is_validated_on_one(tmp_path, corpus):
    run = Run(tmp_path, corpus, model__decoder_layers=0, train__max_steps=2, **TWO_VIEWS).here()
    for line in run.metrics:
        apart = 0.5 * line["step"] / 4 * line["consistency_loss"]
        assert line["loss"] == pytest.approx(line["ctc_loss"] + apart) and apart > 0
    assert "consistency_loss" not in run.state()["dev"]


def test_validation_each_method_and_an_average_decode_it(tmp_path, transducer):
    run = transducer.copy(tmp_path)
    assert run.state()["dev"]["wer"] == 0
    assert "Chosen on dev: decode.lm_weight" in run.here("decode.py", decode__average=2).output
    run.here("decode.py", decode__method="ctc_greedy", decode__chunk_ms=640)
    for method in ("greedy", "modified_beam", "greedy__640ms", "ctc_greedy__640ms"):
        assert run.result(method)["wer"] == 0
    assert "one of [320, 640, 1280]" in run.here("decode.py", decode__chunk_ms=80, expect=2).output

    asr("average", run.exp_dir, "--last=2", "-o", tmp_path / "mean")
    record(tmp_path / "notes.wav", texts := melodies(1))
    words = [
        x.split()
        for x in asr(
            "transcribe", tmp_path / "mean", tmp_path / "notes.wav", "--format=ctm"
        ).splitlines()
    ]
    assert [word[4] for word in words] == texts[0].split()
    for number, (_, _, start, _, _, confidence) in enumerate(words):
        assert number / 2 < float(start) < (number + 1) / 2 and 0.2 < float(confidence) <= 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__streaming": True}, "needs features.normalize=none"),
        (STREAMING | {"model__chunk_ms": "[100]"}, "a list of multiples of 40"),
        ({"model__joiner_dim": 6}, "a multiple of 4"),
        ({"model__joiner_dim": 8, "model__prune_range": 1}, "model.prune_range"),
        ({"loss__consistency_weight": -1}, "loss.consistency_weight"),
        ({"decode__method": "modified_beam"}, "needs a transducer"),
        ({"decode__chunk_ms": 320}, "model.streaming"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(
    tmp_path, corpus, overrides, message
):
    run = Run(tmp_path, corpus, **overrides).here(expect=2)
    assert message in run.output and not run.metrics
