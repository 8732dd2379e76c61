"""`train.ema_decay`."""

import pytest
import torch
from safetensors.torch import save_file

from asr_core.errors import Refused
from asr_core.inference import Recognizer, load_model
from tests.speech import audio_of
from tests.support import Run, asr, assert_identical, edit

OPTIONS = {
    "train__max_steps": 4,
    "train__ema_decay": 0.8,
    "train__validate_every_steps": 3,
    "train__micro_batch_seconds": 9,
    "optim__lr": 2e-3,
    "schedule": "constant",
    "checkpoint__every_steps": 1,
    "checkpoint__keep_last": 20,
    "model__shallow_start": False,
}


@pytest.fixture(scope="module")
def averaged(tmp_path_factory, corpus):
    return Run(tmp_path_factory.mktemp("averaged"), corpus, **OPTIONS).here()


def test_the_average_is_the_weighted_mean_of_the_updates_and_disturbs_none(
    tmp_path, corpus, averaged
):
    shares = {step: 0.8 ** (4 - step) for step in range(1, 5)}
    weights = {step: averaged.tensors(step=step) for step in shares}
    for name, tensor in averaged.tensors("ema").items():
        mean = sum(share * weights[step][name] for step, share in shares.items()) / sum(
            shares.values()
        )
        torch.testing.assert_close(tensor, mean)
    plain = Run(tmp_path, corpus, **OPTIONS | {"train__ema_decay": None}).here()
    assert plain.column("loss") == averaged.column("loss")
    assert plain.state()["dev"]["loss"] != averaged.state()["dev"]["loss"]
    raw = Run(tmp_path / "raw", corpus, decode__weights="raw", **OPTIONS).here()
    assert raw.state()["dev"] == plain.state()["dev"]
    with pytest.raises(Refused, match="no moving average"):
        Recognizer(plain.exp_dir, weights="ema")


def test_a_stop_or_an_oom_in_validation_leaves_both_sets_of_weights_right(
    tmp_path, corpus, averaged
):
    run = Run(tmp_path, corpus, **OPTIONS | {"checkpoint__every_steps": None})
    run.train(faults=[{"at": "validation", "do": "term"}], expect=75)
    assert run.steps == [3] and run.state()["dev"] is None
    assert_identical(run.train(faults=[{"at": "validation", "do": "oom", "times": 1}]), averaged)
    assert run.events("oom") and run.state()["dev"] == pytest.approx(averaged.state()["dev"])


def test_decoding_averaging_and_loading_take_the_average_unless_told_otherwise(tmp_path, averaged):
    run = averaged.copy(tmp_path)
    talkative = averaged.tensors("ema")
    talkative["ctc_output.bias"][5] += 50
    edit(run.checkpoint(), "ema.safetensors", lambda path: save_file(talkative, path))
    words = run.here("decode.py").hypotheses("greedy")["2-1-0000"]
    assert (
        words and not run.here("decode.py", decode__weights="raw").hypotheses("greedy")["2-1-0000"]
    )
    transcribe = "transcribe", run.exp_dir, audio_of(run.overrides["data.corpus_dir"], "2-1-0000")
    assert [asr(*transcribe, *x).split()[1:] for x in ((), ("--weights", "raw"))] == [[words], []]
    asr("average", run.exp_dir, "--last", 2)
    for weights, file in ((None, "ema"), ("raw", "model")):
        assert load_model(run.exp_dir, weights=weights).norm.bias.equal(
            run.tensors(file)["norm.bias"]
        )
        mean = (run.tensors(file, 3)["norm.bias"] + run.tensors(file, 4)["norm.bias"]) / 2
        loaded = load_model(run.exp_dir / "averages/last-2", weights=weights)
        torch.testing.assert_close(loaded.norm.bias.detach(), mean)


def test_the_average_starts_again_after_a_reset_and_may_be_turned_off_and_on(tmp_path, averaged):
    run = averaged.copy(tmp_path).here(train__max_steps=5, checkpoint__reset_optimizer=True)
    assert "Reset: optimizer state, moving average" in run.output
    torch.testing.assert_close(run.tensors("ema"), run.tensors(), rtol=0, atol=0)
    assert "average is dropped" in run.here(train__max_steps=6, train__ema_decay="null").output
    assert "average starts here" in run.here(train__max_steps=7).output
    assert "moving average" not in run.events("resume")[-1]["kept"]
    torch.testing.assert_close(run.tensors("ema"), run.tensors(), rtol=0, atol=0)
