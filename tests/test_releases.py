"""What users have written and stored with each release. The fixtures are never made again."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import yaml

from asr_core.data import Manifest
from asr_core.data.sources import to_lhotse
from tests.support import (
    FIXTURES,
    ROOT,
    STREAMING,
    TRANSDUCER,
    Run,
    asr,
    audio_of,
    pretraining,
    read_lines,
    write_part,
)

RECIPES = FIXTURES / "recipes-0.1.0"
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
        files, texts = [], []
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


VERSION_4 = {
    "pretraining": partial(pretraining, model__dropout=0, model__layers=1, data__crop_seconds=1.2),
    "lora": partial(fine_tuning, model__lora_rank=2),
}


def assert_as_then(run, expected, first_step):
    assert run.column("utterances") == expected["utterances"][first_step - 1 :]
    for key in ("step", "lr", "loss", "grad_norm"):
        assert run.column(key) == pytest.approx(expected[key][first_step - 1 :], rel=1e-3)
    assert not run.events("repair")


@pytest.mark.parametrize("name", ["an4", "custom", "librispeech"])
def test_a_recipe_of_0_1_0_trains_as_then_and_its_checkpoint_resumes_and_transcribes(
    tmp_path, corpus, name
):
    recipe, stored = RECIPES / name, RECIPES / name / "step-00000004"
    expected = json.loads((recipe / "expected.json").read_text())
    fresh, resumed = (old_run(name, tmp_path / each, corpus) for each in ("fresh", "resumed"))
    assert_as_then(fresh.here(recipe=recipe), expected, 1)
    assert fresh.state()["format_version"] == 1
    assert (
        fresh.here("decode.py", recipe=recipe).result("greedy")["wer"] == fresh.status["best_wer"]
    )

    shutil.copytree(stored, resumed.checkpoint(4))
    assert_as_then(resumed.here(recipe=recipe), expected, 5)
    assert asr("transcribe", stored, audio_of(corpus, "2-1-0004")) == expected["transcript"]
    assert expected["transcript"].split()[1:]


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


def misread_run(folder, corpus):
    """0.1.0 could not read memo.m4a, cut talk.mp3 short, lost the ß, and mixed `opposed` away."""
    stored = FIXTURES / "misread-0.1.0"
    tones = shutil.copytree(corpus / "train/1/1", folder / "tones")
    shutil.copytree(stored / "recordings", tones, dirs_exist_ok=True)
    left, rate = soundfile.read(tones / "1-1-0000.flac")
    soundfile.write(tones / "opposed.wav", np.stack([left, -left], 1), rate)
    lines = (tones / "1-1.trans.txt").read_text().splitlines()[:10]
    rows = [f"{x[:8]}.flac,{x[9:]}" for x in lines]
    rows += ["memo.m4a,do", "talk.mp3,in Maßen", "opposed.wav,col·lecció"]
    (tones / "all.csv").write_text("\n".join(["path,text", *rows]), encoding="utf-8")
    lists = {"data__train": "[tones/all.csv]", "data__dev": None, "data__test": None}
    return Run(folder, None, **lists, **SMALL)


@pytest.mark.parametrize("has_its_sets", [True, False])
def test_a_run_of_0_1_0_keeps_what_it_has_misread_until_it_is_moved_over(
    tmp_path, corpus, has_its_sets
):
    stored, custom = FIXTURES / "misread-0.1.0", ROOT / "recipes/custom"
    run, prepared = misread_run(tmp_path, corpus), tmp_path / "data/prepared/custom"
    if has_its_sets:
        shutil.copytree(stored / "prepared", prepared)
    shutil.copytree(stored / "step-00000004", run.checkpoint(4))
    run.here("prepare.py", recipe=custom).here(recipe=custom)
    assert_as_then(run, json.loads((stored / "expected.json").read_text()), 5)
    assert "A new run would read more" in run.output and "memo: 1.2" in run.output
    assert re.search(r"talk: 3\.\d\d s, not [01]\.\d\d s", run.output)
    assert "checkpoint.reset_dataloader=true moves it over" in run.output
    assert "data.text_rules=2" in run.output and run.state()["format_version"] == 1
    assert {json.loads(x.read_text())["version"] for x in prepared.glob("*/info.json")} == {1}

    def texts():
        fingerprint = run.state()["plan"]["fingerprint"]
        (cuts,) = prepared.glob(f"train-*.{fingerprint[:12]}/cuts.jsonl")
        return {x["id"]: x["supervisions"][0]["text"] for x in read_lines(cuts)}

    moved = {"checkpoint__reset_dataloader": "true", "train__max_steps": 9}
    if has_its_sets:
        run.here(recipe=custom, **moved)
        assert texts().items() >= {("memo", "DO"), ("talk", "IN MASSEN")}
    else:
        run.here(recipe=custom, data__text_rules=2, **moved)
        assert texts().items() >= {("memo", "DO"), ("talk", "IN MAẞEN"), ("opposed", "COL·LECCIÓ")}
    assert "train: this run keeps the set" not in run.output


def test_a_recipe_of_0_1_0_and_its_checkpoint_go_on_accelerated(tmp_path, corpus):
    recipe, run = RECIPES / "librispeech", old_run("librispeech", tmp_path, corpus)
    shutil.copytree(recipe / "step-00000004", run.checkpoint(4))
    run.here(recipe=recipe, train__accelerate="true")
    assert_as_then(run, json.loads((recipe / "expected.json").read_text()), 5)
    assert all(run.column("accelerated"))


@pytest.mark.parametrize("name", ["an4", "librispeech"])
def test_a_recipe_of_0_1_0_that_would_ignore_weights_refuses_them(tmp_path, corpus, name):
    run = old_run(name, tmp_path, corpus).here(recipe=RECIPES / name, data__weights="[1]", expect=2)
    assert "would ignore data.weights" in run.output


def test_a_program_of_0_3_0_and_its_checkpoint_of_version_2_go_on(tmp_path, speakers):
    folder, run = FIXTURES / "version-2", Run(tmp_path, None)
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


def test_a_checkpoint_with_a_language_is_of_version_3_and_goes_on(tmp_path, corpus):
    folder, run = FIXTURES / "version-3", old_run("librispeech", tmp_path, corpus)
    shutil.copytree(folder / "step-00000004", run.checkpoint(4))
    run.here(text__language="tr", text__case="lower")
    assert_as_then(run, json.loads((folder / "expected.json").read_text()), 5)
    assert run.state()["format_version"] == 3
    assert (
        "m\u0131" in run.here("decode.py").exp_dir.joinpath("decode/dev/greedy/ref.txt").read_text()
    )


@pytest.mark.parametrize("name", VERSION_4)
def test_checkpoints_of_pretraining_and_with_adapters_are_of_version_4_and_go_on(
    tmp_path, corpus, name
):
    folder, run = FIXTURES / "version-4" / name, VERSION_4[name](tmp_path, corpus)
    shutil.copytree(folder / "step-00000004", run.checkpoint(4))
    assert_as_then(run.here(), json.loads((folder / "expected.json").read_text()), 5)
    assert run.state()["format_version"] == 4
    asr("export", folder / "step-00000004", tmp_path / "exported")


def streaming_transducer(folder, corpus):
    return Run(folder, corpus, optim="muon", **SMALL | TRANSDUCER | STREAMING | {"model__dim": 16})


def test_a_checkpoint_of_a_streaming_transducer_is_of_version_5_and_goes_on(tmp_path, corpus):
    folder, run = FIXTURES / "version-5", streaming_transducer(tmp_path, corpus)
    shutil.copytree(folder / "step-00000004", run.checkpoint(4))
    expected = json.loads((folder / "expected.json").read_text())
    assert_as_then(run.here(), expected, 5)
    assert run.state()["format_version"] == 5
    audio = audio_of(corpus, "2-1-0004")
    heard = asr("transcribe", folder / "step-00000004", audio, "--chunk-ms=320")
    assert heard == expected["transcript"] and heard.split()[1:]


def test_a_fine_tuning_run_of_0_6_0_goes_on_without_its_frozen_layers_state(tmp_path, corpus):
    folder, run = FIXTURES / "wav2vec2-0.6.0", fine_tuning(tmp_path, corpus)
    shutil.copytree(folder / "step-00000004", run.checkpoint(4))
    assert any("feature_extractor" in key for key in run.tensors("optimizer"))
    assert_as_then(run.here(), json.loads((folder / "expected.json").read_text()), 5)
    assert not any("feature_extractor" in key for key in run.tensors("optimizer"))
    assert run.state()["format_version"] == 1


def test_a_checkpoint_without_a_language_has_the_text_settings_that_every_release_knows(unbroken):
    config = yaml.safe_load((unbroken.checkpoint() / "config.yaml").read_text())
    assert list(config["text"]) == ["case", "unicode", "remove", "punctuation"]
    assert config["data"]["text_rules"] == 2 and unbroken.state()["format_version"] == 1


def test_a_set_of_version_2_still_leads_to_its_samples():
    """Its cuts store how FFmpeg gets to a whole file, a segment, and a member of an archive."""
    manifest = Manifest(FIXTURES / "prepared-0.6.0")
    recordings = FIXTURES / "misread-0.1.0/recordings"
    assert len(manifest) == 3
    for entry in map(manifest.entry, range(3)):
        source, text = entry["recording"]["sources"][0], entry["supervisions"][0]["text"]
        name = Path(source["source"]).name
        source["source"] = str((manifest.folder if name.endswith(".tar") else recordings) / name)
        with av.open(str(recordings / text.lower())) as file:
            whole = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
        cut = to_lhotse(entry)
        expected = whole[round(16_000 * cut.start) :][: cut.num_samples]
        assert np.allclose(cut.load_audio()[0], expected, atol=1e-5) and expected.std() > 0.005
