"""A run that is too short for one of its settings says so, at its start and at its end."""

import json
import re

import pytest

from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import TRANSDUCER
from tests.trainer.direct import DirectRun

KEY = re.compile(r"\b((?:model|schedule|loss|train)\.\w+)=")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return write_wav2vec2(tmp_path_factory.mktemp("wav2vec2"))


def shortfall(run):
    return json.loads((run.exp_dir / "status.json").read_text()).get("shortfall", "")


def unreached(run):
    """Return the keys that the summary names, after checking that the start has named them too."""
    keys = set(KEY.findall(shortfall(run)))
    start, summary = run.output.split("Finished at step")
    for output in (start, summary):
        lines = re.findall(r"too soon.*((?:\n  .*)*)", output)
        assert set(KEY.findall("".join(lines))) == keys
    return keys


def test_a_run_that_never_thaws_its_encoder_says_so_until_it_is_extended(
    tmp_path, corpus, pretrained
):
    options = {"+exp": "wav2vec2", "model__pretrained": pretrained, "model__freeze_updates": 2}
    options |= {"schedule__warmup_steps": 3, "schedule__hold_steps": 0, "schedule__decay_steps": 1}
    run = DirectRun(tmp_path, corpus, **options).here(train__max_steps=2)
    stages = {"schedule.warmup_steps", "schedule.hold_steps", "schedule.decay_steps"}
    assert unreached(run) == {"model.freeze_updates", *stages}
    assert "train.max_steps" in shortfall(run)
    head = sum(x.numel() for name, x in run.tensors().items() if name.startswith("ctc_output."))
    assert f"parameters ({head} trained)" in run.output

    assert unreached(run.here(train__max_steps=4)) == set()
    trained = sum(x.numel() for name, x in run.tensors().items() if "feature_extractor" not in name)
    assert f"parameters ({trained:,} trained)" in run.output


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"schedule": "constant"}, ""),
        ({"schedule": "noam", "schedule__warmup_steps": 3}, "schedule.warmup_steps"),
        ({"schedule": "foam", "schedule__warmup_steps": 2}, ""),
        (
            {"schedule": "cosine", "schedule__warmup_steps": 1, "schedule__decay_steps": 2},
            "schedule.decay_steps",
        ),
        ({"schedule": "epoch_decay"}, "schedule.first_decay_epoch schedule.epoch_length"),
        ({"schedule": "constant", "train__ema_decay": 0.9}, "train.ema_decay"),
        ({"schedule": "constant", **TRANSDUCER}, "loss.warmup_steps"),
    ],
)
def test_each_setting_that_two_steps_do_not_reach_is_named(tmp_path, corpus, options, keys):
    run = DirectRun(tmp_path, corpus, train__max_steps=2, **options).here()
    assert unreached(run) == set(keys.split())


def test_a_run_that_epochs_end_is_told_to_raise_those(tmp_path, corpus):
    options = {"schedule": "gloam", "schedule__warmup_steps": 50, "schedule__first_decay_epoch": 1}
    options |= {"train__max_steps": "null", "train__batch_seconds": 20}
    run = DirectRun(tmp_path, corpus, **options).here(train__max_epochs=1)
    by_epoch = {"schedule.first_decay_epoch", "schedule.epoch_length"}
    assert unreached(run) == {"schedule.warmup_steps", *by_epoch}
    assert "train.max_epochs" in shortfall(run)
    assert unreached(run.here(train__max_epochs=2)) == {"schedule.warmup_steps"}


def test_a_run_that_is_extended_past_its_decay_to_zero_says_that_it_will_learn_nothing(
    tmp_path, corpus
):
    options = {"schedule": "linear", "schedule__warmup_steps": 1, "schedule__decay_steps": 1}
    run = DirectRun(tmp_path, corpus, schedule__final_scale=0, **options).here(train__max_steps=2)
    assert "learning rate is 0" not in run.output
    run.here(train__max_steps=4)
    assert "is 0 after step 2, so the last 2 updates" in run.output
    assert run.column("lr")[2:] == [0, 0]
    run.here(train__max_steps=5, schedule__decay_steps=5)
    assert "learning rate is 0" not in run.output and run.column("lr")[-1] > 0
