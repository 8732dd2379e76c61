"""Whole runs of the Zipformer, afresh and from icefall's files."""

import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import ANY

import pytest
import torch

from asr_core.models.loading import load_model
from tests import support
from tests.models.zipformer.support import TOKENS, icefall_pieces, small_zipformer, write_icefall
from tests.support import STREAMING, ZIPFORMER, assert_identical, assert_same_objective
from tests.trainer.direct import DirectRun

QUICK = {"train__max_steps": 4, "memory__preflight": False, "model__zipformer__warmup_steps": 2}
CAUSAL = ZIPFORMER | QUICK | STREAMING | {"model__chunk_ms": "[160,320]"}
Run = partial(support.Run, **CAUSAL)
FINE_TUNING = {"+exp": "zipformer", "train__max_steps": 2, "memory__preflight": False}
FINE_TUNING |= {"model__decoder_layers": 0, "tokenizer__kind": "char"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("whole"), corpus).here()


def test_with_all_randomness_an_update_is_the_same_split_and_on_two_sharded_ranks(
    tmp_path, corpus, whole
):
    split = Run(tmp_path / "split", corpus, train__micro_batch_seconds=4).here()
    sharded = {"distributed__nproc": 2, "distributed__shard_optimizer": True}
    ranks = Run(tmp_path / "ranks", corpus, **sharded).train()
    assert max(split.column("micro_batches")) > 2 > max(whole.column("micro_batches"))
    for run in (split, ranks):
        assert_same_objective(run, whole)


def test_two_views_of_normalised_features_give_the_same_update_when_split(tmp_path, corpus):
    options = ZIPFORMER | QUICK | {"features__normalize": "utterance", "train__max_steps": 2}
    whole = support.Run(tmp_path / "whole", corpus, **options).here()
    split = support.Run(tmp_path / "split", corpus, train__micro_batch_seconds=4, **options).here()
    assert max(split.column("micro_batches")) > max(whole.column("micro_batches"))
    assert_same_objective(split, whole)


def test_with_all_randomness_it_resumes_bit_for_bit_after_a_kill(tmp_path, corpus):
    options = {"checkpoint__every_steps": 3, "loss__consistency_weight": 0}
    killed = Run(tmp_path / "killed", corpus, **options).killed_and_resumed(after=3)
    steps = killed.overrides["train.max_steps"]
    assert_identical(
        killed, Run(tmp_path / "whole", corpus, **options).here(train__max_steps=steps)
    )


def test_a_run_decodes_in_chunks_and_refuses_other_heads_in_the_same_weights(whole):
    whole.here("decode.py", decode__method="greedy", decode__chunk_ms=320)
    assert whole.result("greedy__320ms")["undecoded"] == 0
    assert (
        "model.zipformer"
        in whole.here(
            model__zipformer__num_heads="[1]",
            model__zipformer__query_head_dim=8,
            model__zipformer__value_head_dim=8,
            model__zipformer__pos_head_dim=8,
            expect=2,
        ).output
    )
    assert load_model(whole.exp_dir).can_stream


def fine_tune(folder, corpus, source, **options):
    return DirectRun(folder, corpus, model__pretrained=source, **FINE_TUNING | options)


def test_fine_tuning_starts_from_the_file_and_then_needs_it_no_more(tmp_path, corpus):
    model = small_zipformer(causal=True, ctc=False)
    source = write_icefall(tmp_path / "icefall", model).parent
    run = support.Run(tmp_path, corpus, model__pretrained=source, **FINE_TUNING)
    run.here(train__max_steps=1, model__freeze_updates=1, optim__min_rms=1e-5)
    assert run.column("lr") == [pytest.approx(0.0045 * 0.109, rel=1e-3)]
    weights = run.tensors()
    for name, tensor in model.state_dict().items():
        assert weights[name].equal(tensor) != name.startswith("transducer."), name
        assert (weights[name] - tensor).norm() <= 1e-3 * tensor.norm()
    shutil.rmtree(source)
    run.here(model__pretrained=None)
    assert run.column("step") == [1, 2] and "ctc_loss" not in run.metrics[-1]
    assert load_model(run.exp_dir).architecture == replace(model.architecture, stacks=ANY)


@pytest.mark.parametrize(("head", "added"), [("auto", 1), ("new", None)])
def test_a_head_is_extended_for_the_text_or_replaced(tmp_path, corpus, head, added):
    model = small_zipformer()
    source = write_icefall(tmp_path / "icefall", model).parent
    (source / "bpe.model").write_bytes(icefall_pieces(texts=["do re mi fo dore"] * 9))
    run = fine_tune(tmp_path, corpus, source, model__head=head, train__max_steps=0).here()
    weights = run.tensors()
    assert weights["front_end.first.weight"].equal(model.front_end.first.weight)
    output = weights["ctc_output.weight"]
    if added:
        assert len(output) == TOKENS + added and output[:TOKENS].equal(model.ctc_output.weight)
    else:
        assert not torch.isin(output, model.ctc_output.weight).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features__normalize": "utterance"}, "features.normalize=utterance"),
        ({"features__num_bins": 40}, "features.num_bins=40"),
        ({"model__streaming": True}, "not causal"),
        ({"model__lora_rank": 2}, "model.lora_rank=2"),
        ({"+exp": "tiny"}, "zipformer suits the model"),
    ],
)
def test_settings_that_do_not_suit_the_file_are_refused(tmp_path, corpus, options, message):
    source = write_icefall(tmp_path / "icefall", small_zipformer())
    assert message in fine_tune(tmp_path, corpus, source, **options).here(expect=2).output


def test_what_is_no_file_of_icefalls_is_refused_with_the_remedy(tmp_path, corpus, whole):
    for source, message in {
        whole.exp_dir: "checkpoint.finetune_from_model",
        tmp_path / "lost.pt": "There is no such file",
    }.items():
        assert message in fine_tune(tmp_path, corpus, source).here(expect=2).output


def test_a_run_from_scratch_does_not_go_on_under_the_name_of_a_pretrained_model(tmp_path, whole):
    source = write_icefall(tmp_path / "icefall", small_zipformer(causal=True))
    run = whole.copy(tmp_path).here(model__pretrained=source, expect=2)
    assert "did not begin with a pretrained Zipformer" in run.output
