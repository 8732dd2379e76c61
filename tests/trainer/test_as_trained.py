"""A run is what it was trained as, whatever a later command leaves out or changes."""

import json
import shutil
from unittest import mock

import pytest
import yaml

from asr_core.errors import Refused
from asr_core.storage import files
from tests.speech import audio_of
from tests.support import RECIPE, ROOT, STREAMING, Run, assert_identical
from tests.trainer.direct import DirectRun

HALF = "x = x + 0.5 * self.dropout(self.first_half"


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def stored(run):
    paths = [run.exp_dir / "config.yaml", run.exp_dir / "metrics.jsonl"]
    paths += sorted(run.exp_dir.glob("checkpoints/*/*"))
    return {path: files.sha256(path) for path in paths}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def recipe(tmp_path):
    return shutil.copytree(RECIPE, tmp_path / "librispeech")


def test_a_command_that_names_only_the_folder_goes_on_exactly(tmp_path, corpus):
    options = {"optim": "adamw", "optim__lr": 0.02, "model__attention_locality": 2, **STREAMING}
    whole = DirectRun(tmp_path / "whole", corpus, **options).here()
    run = Run(tmp_path / "parts", corpus, **options).here(train__max_steps=4)
    run.overrides = {"exp_dir": run.exp_dir, "device": "cpu", "data.num_workers": 0}
    run.here(train__max_steps=6)
    log = (run.exp_dir / "train.log").read_text()
    assert "model.streaming=true" in log and "optim.lr=0.02" in log
    assert_identical(run.here(train__max_steps=8), whole)
    assert config_of(run.exp_dir) == config_of(run.checkpoint())


def test_a_resume_that_leaves_out_keep_last_deletes_nothing_until_it_is_named(tmp_path, corpus):
    run = Run(tmp_path, corpus, checkpoint__every_steps=1, checkpoint__keep_best=0)
    run.here(checkpoint__keep_last=100, train__max_steps=5).here(train__max_steps=7)
    assert run.steps == [1, 2, 3, 4, 5, 6, 7] and "checkpoint.keep_last=100" in run.output
    assert run.here(checkpoint__keep_last=3).steps == [6, 7, 8]


def test_settings_of_the_machine_and_requests_come_from_each_command(tmp_path, corpus):
    run = Run(tmp_path, corpus)
    once = {"memory__wait_seconds": 1, "train__max_minutes": 99, "checkpoint__reset_meters": True}
    config = config_of(run.here(train__max_steps=2, **once).here(train__max_steps=3).checkpoint())
    assert config["memory"]["wait_seconds"] == 60 and config["train"]["max_minutes"] is None
    assert not config["checkpoint"]["reset_meters"]


def test_an_end_that_is_named_lifts_the_one_that_an_earlier_command_gave(tmp_path, corpus):
    run = Run(tmp_path, corpus).here(train__max_steps=2)
    assert "already finished" in run.here(train__max_steps=None).output
    run.here(train__max_steps=None, train__max_epochs=1)
    assert run.state()["progress"]["epoch"] == 1 and run.steps[-1] > 2
    assert "already finished" in run.here(train__max_steps=None).output


def test_an_edit_of_the_recipes_defaults_counts_unless_a_command_gave_that_setting(
    tmp_path, corpus, recipe
):
    run = Run(tmp_path, corpus).here(recipe=recipe, train__max_steps=2, train__max_set_aside=0.3)
    with (recipe / "defaults.yaml").open("a") as file:
        file.write("train:\n  max_set_aside: 0.4\n  clip_norm: 2.0\n")
    train = config_of(run.here(recipe=recipe, train__max_steps=3).checkpoint())["train"]
    assert (train["max_set_aside"], train["clip_norm"]) == (0.3, 2.0)


def test_a_new_choice_of_optimizer_wins_over_a_preset_that_is_left_out(tmp_path, corpus):
    run = Run(tmp_path, corpus).here(train__max_steps=2)
    before = config_of(run.checkpoint())
    after = config_of(run.here(optim="adamw", train__max_steps=3, **{"+exp": None}).checkpoint())
    assert after["optim"] == before["optim"] | {"name": "adamw", "weight_decay": 0.1}
    assert after["schedule"] == before["schedule"]


@pytest.mark.parametrize(
    ("command", "lr", "warmup_steps"),
    [
        ({"optim": "scaled_adam", "schedule": "eden"}, 0.045, 500),
        ({"optim": "scaled_adam", "optim__lr": 0.02}, 0.02, 200),
        ({"+exp": "zipformer", "optim": "adamw", "schedule": "cosine"}, 5e-4, 500),
        ({"+exp": "zipformer", "model__pretrained": "x", "optim": "scaled_adam"}, 0.0045, 100),
    ],
)
def test_scaled_adam_and_eden_share_no_presets_rate_or_warm_up_with_others(
    tmp_path, corpus, command, lr, warmup_steps
):
    with mock.patch("asr_core.trainer.start_training", side_effect=Refused("Seen.")) as start:
        Run(tmp_path, corpus, **command).here(expect=2)
    (cfg,) = start.call_args.args
    assert (cfg.optim.lr, cfg.schedule.warmup_steps) == (lr, warmup_steps)


def test_scaled_adam_trains_a_conformer_and_keeps_its_rate_and_its_state(tmp_path, corpus):
    options = {"optim": "scaled_adam", "schedule": "eden", "train__max_steps": 5}
    whole, run = (Run(tmp_path / name, corpus, **options) for name in ("whole", "resumed"))
    run.here(train__max_steps=3, optim__lr=0.03).here()
    assert_identical(run, whole.here(optim__lr=0.03))
    assert "reset_optimizer" in run.here(optim="adam", train__max_steps=6, expect=2).output
    run.here(train__max_steps=6, checkpoint__reset_optimizer=True)
    steps = run.tensors("optimizer")["norm.weight/size_state"][0]
    assert steps == 1 and run.column("lr")[5] > run.column("lr")[4]


def test_a_start_that_trains_nothing_rewrites_nothing(tmp_path, unbroken):
    run = unbroken.copy(tmp_path)
    before = stored(run)
    run.here(optim__lr=0.5, model__dropout=0.3, checkpoint__keep_last=1)
    assert "trains nothing" in run.output and not run.events("config_changed")
    run.here(model__attention_locality=1, train__max_steps=9, expect=2)
    assert stored(run) == before


def test_a_setting_that_makes_the_weights_compute_something_else_is_refused(tmp_path, corpus):
    direct = DirectRun(tmp_path, corpus, **STREAMING).here(train__max_steps=1)
    launched = Run(tmp_path, corpus, **STREAMING)
    for run, key, value in (
        (launched, "model.attention_locality", 1),
        (direct, "model.streaming", False),
        (direct, "model.left_context_ms", "[640]"),
    ):
        for script in ("train.py", "decode.py"):
            run.here(script, expect=2, **{key: value})
            assert key in run.output and "checkpoint.accept_model_change" in run.output
            assert "Error executing job" not in run.output
    assert direct.steps == [1]


def test_an_edit_is_judged_by_what_it_computes_and_is_accepted_once(tmp_path, corpus, recipe):
    run = DirectRun(tmp_path, corpus)
    source = recipe / "model.py"
    run.here(recipe=recipe, train__max_steps=2)
    replace_in(
        source,
        HALF,
        "half = 1 / 2  # a refactoring\n        x = x + half * self.dropout(self.first_half",
    )
    run.here(recipe=recipe, train__max_steps=3, model__dropout=0.2)
    run.here("decode.py", recipe=recipe)

    replace_in(source, "half = 1 / 2", "half = 0.55")
    for script in ("train.py", "decode.py"):
        run.here(script, recipe=recipe, expect=2)
        assert "model.py" in run.output and "checkpoint.accept_model_change" in run.output
    run.overrides["checkpoint.accept_model_change"] = True
    run.here(recipe=recipe, train__max_steps=4).here(recipe=recipe, train__max_steps=5)
    assert [each["step"] for each in run.events("model_changed")] == [3]
    assert run.state()["model_since_step"] == 3

    replace_in(source, "half = 0.55", "half = 0.6")
    assert "already" in run.here(recipe=recipe, expect=2).output
    run.here(recipe=recipe, checkpoint__restore_file=run.checkpoint())
    assert run.state()["model_since_step"] == 5


def test_other_features_are_a_change_of_the_model_that_is_accepted_once(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus).here(train__max_steps=1)
    run.overrides["checkpoint.accept_model_change"] = True
    run.here(features__normalize="none", train__max_steps=2)
    assert run.state()["model_since_step"] == 1 and len(run.events("model_changed")) == 1
    assert "already" in run.here(features__normalize="utterance", expect=2).output


def test_the_best_checkpoint_is_decoded_with_the_settings_of_the_present_model(tmp_path, corpus):
    DirectRun(tmp_path, corpus).here(train__max_steps=1)
    run = Run(tmp_path, corpus)
    run.here(model__attention_locality=1, checkpoint__accept_model_change=True, train__max_steps=2)
    assert run.state()["best"]["wer"]["step"] == 1
    assert run.here("decode.py", decode__checkpoint="best").result("greedy")["step"] == 2


def test_decoding_takes_the_models_settings_from_its_checkpoint(tmp_path, corpus):
    run = Run(tmp_path, corpus).here(model__attention_locality=1, train__max_steps=3)
    config = config_of(run.exp_dir)
    config["model"]["attention_locality"] = 4.0
    config["features"]["normalize"] = "none"
    (run.exp_dir / "config.yaml").write_text(yaml.safe_dump(config))
    assert run.here("decode.py").result("greedy")["wer"] == run.state()["dev"]["wer"]


def test_a_new_relative_path_is_read_from_the_folder_of_the_command(tmp_path, corpus):
    custom = ROOT / "recipes/custom"
    lines = (corpus / "train/1/1/1-1.trans.txt").read_text().splitlines()
    rows = [f"{audio_of(corpus, line[:8])},{line[9:]}\n" for line in lines]
    run = Run(tmp_path / "then", None, data__train="all.csv", data__dev=None, data__test=None)
    (run.folder / "all.csv").write_text("path,text\n" + "".join(rows[:20]))
    (run.folder / "test.csv").write_text("path,text\n" + rows[20])
    run.here(recipe=custom, train__max_steps=1)
    run.folder = tmp_path
    (tmp_path / "test.csv").write_text("path,text\n" + "".join(rows[21:]))
    run.here("decode.py", recipe=custom, data__train=None, data__test="[test.csv]")
    assert list(run.hypotheses("greedy", "test")) == [line[:8] for line in lines[21:]]


def test_what_a_user_has_put_into_a_checkpoint_outlives_its_pruning(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, checkpoint__keep_last=1, checkpoint__keep_best=0)
    (run.here(train__max_steps=1).checkpoint() / "notes.txt").write_text("mine")
    assert run.here(train__max_steps=2).steps == [2]
    assert (run.exp_dir / "checkpoints/step-00000001.kept/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.yaml", "status.json", "metrics.jsonl"])
def test_another_programs_folder_is_not_trained_in(tmp_path, corpus, name):
    run = Run(tmp_path, corpus)
    run.exp_dir.mkdir()
    (run.exp_dir / name).write_text(json.dumps({"mine": 1}))
    run.here(optim__lrr=1, expect=2)
    assert f"would overwrite its {name}" in run.here(expect=2).output
    assert {x.name: x.read_text() for x in run.exp_dir.iterdir()} == {name: '{"mine": 1}'}
