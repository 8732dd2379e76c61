"""What users have written and stored with each release. The fixtures are never made again."""

import json
import shutil
from functools import partial

import pytest

from asr_core.checkpoint.upgrade import read_config
from asr_core.models.config import ModelConfig
from tests.speech import audio_of, write_part
from tests.support import FIXTURES, ROOT, STREAMING, TRANSDUCER, Run, asr, pretraining, run_sh

RELEASES = ["0.1.0", "0.9.0"]
RECIPES = FIXTURES / "recipes-0.1.0"
CHECKPOINTS = FIXTURES / "checkpoints-0.9.0"
SMALL = {"model__dropout": 0, "model__dim": 8, "model__hidden_dim": 8, "model__layers": 1}
SMALL |= {"model__subsampling_channels": 2, "model__shallow_start": False}


def old_run(name, folder, corpus):
    """The tones, laid out as that recipe reads them."""
    run = Run(folder, corpus, **SMALL)
    if name == "custom":
        lines = (corpus / "train/1/1/1-1.trans.txt").read_text().splitlines()
        rows = (f"{audio_of(corpus, x[:8])},{x[9:]},level {n}\n" for n, x in enumerate(lines))
        (folder / "all.csv").write_text("path,text,Noise\n" + "".join(rows))
        run.overrides |= {"data.train": f"[{folder}/all.csv]", "data.dev": None, "data.test": None}
    elif name == "an4":
        run.overrides["data.corpus_dir"] = an4 = folder / "an4"
        files = []
        texts = []
        for speaker in range(7):
            write_part(folder / "tones", [1.0, 1.5, 2.0], speaker)
            moved = shutil.move(folder / f"tones/{speaker}/1", an4 / f"wav/an4_clstk/{speaker}")
            for line in (moved / f"{speaker}-1.trans.txt").read_text().splitlines():
                files.append(f"an4_clstk/{speaker}/{line[:8]}\n")
                texts.append(f"<s> {line[9:]} </s> ({line[:8]})\n")
        (an4 / "etc").mkdir()
        (an4 / "etc/an4_train.fileids").write_text("".join(files))
        (an4 / "etc/an4_train.transcription").write_text("".join(texts))
    return run


def fine_tuning(folder, corpus, **overrides):
    options = {"+exp": "wav2vec2", "model__pretrained": "model", "model__freeze_updates": 0}
    options |= {"model__dropout": 0, "optim__lr": 1e-3, "schedule__warmup_steps": 1}
    return Run(folder, corpus, **options | overrides)


def streaming_transducer(folder, corpus):
    return Run(folder, corpus, optim="muon", **SMALL | TRANSDUCER | STREAMING | {"model__dim": 16})


# Each name begins with the format version that 0.9.0 wrote for such a run.
RUNS = {
    "1-wav2vec2": fine_tuning,
    "3-turkish": partial(Run, text__language="tr", text__case="lower", **SMALL),
    "4-lora": partial(fine_tuning, model__lora_rank=2),
    "4-pretraining": partial(
        pretraining, model__dropout=0, model__layers=1, data__crop_seconds=1.2
    ),
    "5-streaming-transducer": streaming_transducer,
}


def assert_as_then(run, expected, first_step):
    assert run.column("utterances") == expected["utterances"][first_step - 1 :]
    for key in ("step", "lr", "loss", "grad_norm"):
        assert run.column(key) == pytest.approx(expected[key][first_step - 1 :], rel=1e-3)
    assert not run.events("repair")


@pytest.mark.parametrize("name", ["an4", "custom", "librispeech"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_recipe_trains_as_then_and_its_checkpoint_resumes_and_transcribes(
    tmp_path, corpus, release, name
):
    recipe = FIXTURES / f"recipes-{release}" / name
    stored = recipe / "step-00000004"
    expected = json.loads((recipe / "expected.json").read_text())
    fresh, resumed = (old_run(name, tmp_path / each, corpus) for each in ("fresh", "resumed"))
    assert_as_then(fresh.here(recipe=recipe), expected, 1)
    fresh.here("decode.py", recipe=recipe)
    assert fresh.result("greedy")["wer"] == fresh.status["best_wer"]

    shutil.copytree(stored, resumed.checkpoint(4))
    assert_as_then(resumed.here(recipe=recipe), expected, 5)
    audio = audio_of(corpus, "2-1-0004")
    assert expected["transcript"].split()[1:]
    assert asr("transcribe", stored, audio) == expected["transcript"]
    if name == "librispeech":  # A release's recipes store their checkpoints alike.
        asr("export", stored, tmp_path / "exported")
        assert asr("transcribe", tmp_path / "exported", audio) == expected["transcript"]
        resumed.here("decode.py", recipe=recipe, decode__checkpoint=stored)
        assert resumed.result("greedy")["step"] == 4


def test_the_pretraining_script_of_0_9_0_resumes_its_checkpoint(tmp_path, corpus):
    stored = CHECKPOINTS / "4-pretraining"
    script = FIXTURES / "recipes-0.9.0/librispeech/pretrain.py"
    run = RUNS["4-pretraining"](tmp_path, corpus, script)
    shutil.copytree(stored / "step-00000004", run.checkpoint(4))
    assert_as_then(run.here(), json.loads((stored / "expected.json").read_text()), 5)


def test_the_run_sh_of_0_9_0_runs_its_stages(tmp_path, corpus):
    arguments = old_run("custom", tmp_path, corpus).arguments()
    ended = run_sh(FIXTURES / "recipes-0.9.0/custom", tmp_path, "--stop-stage", "1", *arguments)
    assert ended.returncode == 0 and "train: 22 utterances" in ended.stdout, ended.stdout


@pytest.mark.parametrize("recipe", [ROOT / "recipes/custom", RECIPES / "custom"])
def test_a_run_of_0_1_0_that_lacked_a_file_makes_the_same_updates_after_it_turns_up(
    tmp_path, corpus, recipe
):
    """It began without 1-1-0007 and without workers, and its recordings have moved since."""
    stored = FIXTURES / "prepared-0.1.0"
    folder = shutil.copytree(corpus / "train/1/1", tmp_path / "tones")
    lines = (folder / "1-1.trans.txt").read_text().splitlines()
    (folder / "all.csv").write_text(
        "path,text\n" + "".join(f"{x[:8]}.flac,{x[9:]}\n" for x in lines)
    )
    lists = {"data__train": "[tones/all.csv]", "data__dev": None, "data__test": None}
    run = Run(tmp_path, None, data__num_workers=1, **lists, **SMALL)
    shutil.copytree(stored / "prepared", tmp_path / "data/prepared/custom")
    shutil.copytree(stored / "step-00000004", run.checkpoint(4))
    run.train(script=recipe / "train.py")
    assert_as_then(run, json.loads((stored / "expected.json").read_text()), 5)
    assert "the audio of 1-1-0007 has turned up" in run.output


def test_a_recipe_of_0_1_0_and_its_checkpoint_go_on_accelerated(tmp_path, corpus):
    recipe = RECIPES / "librispeech"
    run = old_run("librispeech", tmp_path, corpus)
    shutil.copytree(recipe / "step-00000004", run.checkpoint(4))
    run.here(recipe=recipe, train__accelerate="true")
    assert_as_then(run, json.loads((recipe / "expected.json").read_text()), 5)
    assert all(run.column("accelerated"))


@pytest.mark.parametrize("name", ["an4", "librispeech"])
def test_a_recipe_of_0_1_0_that_would_ignore_weights_refuses_them(tmp_path, corpus, name):
    run = old_run(name, tmp_path, corpus).here(recipe=RECIPES / name, data__weights="[1]", expect=2)
    assert "would ignore data.weights" in run.output


def test_a_program_without_a_tokenizer_and_its_checkpoint_of_version_2_go_on(tmp_path, speakers):
    folder = CHECKPOINTS / "2-classifier"
    run = Run(tmp_path, None)
    run.overrides = {"exp_dir": run.exp_dir, "data.corpus_dir": speakers}
    shutil.copytree(folder / "step-00000004", run.checkpoint(4))
    expected = json.loads((folder / "expected.json").read_text())
    assert_as_then(run.here(recipe=folder), expected, 5)
    assert run.state()["dev"] == pytest.approx(expected["dev"], rel=1e-3)
    assert "without a tokenizer" in asr(
        "transcribe", run.exp_dir, audio_of(speakers, "1-1-0000"), "--trust-code", expect=2
    )
    listing = run.checkpoint() / "checksums.sha256"
    listing.write_text(listing.read_text().partition("ema.safetensors\n")[2])
    assert "checksums.sha256 is incomplete" in asr("inspect", run.checkpoint(), expect=2)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_each_version_resumes_decodes_transcribes_and_exports(
    tmp_path, corpus, name
):
    stored = CHECKPOINTS / name / "step-00000004"
    expected = json.loads((CHECKPOINTS / name / "expected.json").read_text())
    assert json.loads((stored / "state.json").read_text())["format_version"] == int(name[0])
    run = RUNS[name](tmp_path, corpus)
    shutil.copytree(stored, run.checkpoint(4))
    assert_as_then(run.here(), expected, 5)
    asr("export", stored, tmp_path / "exported")
    if "transcript" not in expected:
        return
    options = ["--chunk-ms=320"] if "streaming" in name else []
    asr("export", stored, tmp_path / "plain", "--format=plain")
    for model in (stored, tmp_path / "plain"):
        printed = asr("transcribe", model, audio_of(corpus, "2-1-0004"), *options)
        assert printed == expected["transcript"]
    run.here("decode.py", decode__method="greedy")
    assert run.result("greedy")["wer"] == run.state()["dev"]["wer"]
    if "turkish" in name:
        assert "m\u0131" in (run.exp_dir / "decode/dev/greedy/ref.txt").read_text()


def run_of_0_9_0(folder, corpus):
    """It was given a small model, model.attention_locality=2 and optim.lr=0.003, and has moved."""
    tones = shutil.copytree(corpus / "train/1/1", folder / "tones")
    lines = (tones / "1-1.trans.txt").read_text().splitlines()
    rows = (f"{line[:8]}.flac,{line[9:]}\n" for line in lines)
    (tones / "all.csv").write_text("path,text\n" + "".join(rows))
    run = Run(folder, None)
    run.overrides = {"exp_dir": run.exp_dir, "device": "cpu", "data.num_workers": 0}
    shutil.copytree(FIXTURES / "run-0.9.0/exp", run.exp_dir)
    shutil.copytree(FIXTURES / "run-0.9.0/prepared", folder / "data/prepared/custom")
    return run


def test_a_run_folder_of_0_9_0_is_whole_and_goes_on_with_its_own_settings(tmp_path, corpus):
    custom = ROOT / "recipes/custom"
    run = run_of_0_9_0(tmp_path, corpus)
    expected = json.loads((FIXTURES / "run-0.9.0/expected.json").read_text())
    then = run.result("greedy")
    assert f"{then['wer']:.2f}" in asr("report", run.exp_dir, "-o", tmp_path / "report.png")
    assert "version 1" in asr("inspect", run.checkpoint())
    assert asr("transcribe", run.exp_dir, audio_of(corpus, "2-1-0004")) == expected["transcript"]
    assert run.here("decode.py", recipe=custom).result("greedy")["wer"] == then["wer"]

    best = run.state()["meters"]["best_wer"]
    assert run.here(recipe=custom).status["best_wer"] == best and run.steps == [2, 4]
    run.here(recipe=custom, train__max_steps=6).here(recipe=custom, train__max_steps=8)
    assert_as_then(run, expected, 1)
    assert run.steps == [2, 4, 6, 8]


def test_a_checkpoint_without_a_signature_is_held_to_its_own_code_and_settings(tmp_path, corpus):
    custom = shutil.copytree(ROOT / "recipes/custom", tmp_path / "custom")
    run = run_of_0_9_0(tmp_path, corpus)
    source = custom / "model.py"
    run.here(recipe=custom, model__attention_locality=4, train__max_steps=5, expect=2)
    assert "would compute something else" in run.output
    original = source.read_text()
    source.write_text(original.replace("x + 0.5 *", "x + 0.6 *"))
    assert "model.py" in run.here(recipe=custom, train__max_steps=5, expect=2).output
    source.write_text(original.replace("x + 0.5 *", "x + (1 / 2) *"))
    assert run.here(recipe=custom, train__max_steps=5).steps[-1] == 5


def test_the_family_of_wav2vec2_is_read_as_that_of_the_encoders(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {family: wav2vec2}")
    assert ModelConfig(**read_config(tmp_path / "config.yaml")["model"]).family == "encoder"
