"""Runs whose data an earlier release has misread go on with their weights and the right data."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from asr_core.data.prepare.sets import find_training_set
from tests.audio.encoding import encode
from tests.audio.films import delayed, film, frames_until
from tests.support import FIXTURES, ROOT, Run, assert_identical
from tests.test_releases import SMALL

CUSTOM = ROOT / "recipes/custom"
TABLE = {"data__train": "[tones/all.csv]", "data__dev": None, "data__test": None}
CHINESE = {"DO": "多", "RE": "来", "MI": "米", "FA": "发", " ": ""}


def tone_rows(folder, corpus):
    tones = shutil.copytree(corpus / "train/1/1", folder / "tones")
    left, rate = soundfile.read(tones / "1-1-0000.flac")
    soundfile.write(tones / "opposed.wav", np.stack([left, -left], 1), rate)
    lines = (tones / "1-1.trans.txt").read_text().splitlines()[:10]
    return [f"{x[:8]}.flac,{x[9:]}" for x in lines]


def run_on(folder, rows, **options):
    (folder / "tones/all.csv").write_text("\n".join(["path,text", *rows]), encoding="utf-8")
    return Run(folder, None, CUSTOM / "train.py", **TABLE | SMALL | options)


def misread_run(folder, corpus):
    """0.1.0 could not read memo.m4a, cut talk.mp3 short, lost the ß, and mixed `opposed` away."""
    rows = tone_rows(folder, corpus)
    shutil.copytree(FIXTURES / "misread-0.1.0/recordings", folder / "tones", dirs_exist_ok=True)
    return run_on(folder, [*rows, "memo.m4a,do", "talk.mp3,in Maßen", "opposed.wav,col·lecció"])


def chinese_run(folder, corpus):
    """0.1.0 gave the same ids, lengths and texts. It mixed `opposed` away, and ranked by WER."""
    rows = [*tone_rows(folder, corpus), "opposed.wav,FA FA"]
    for word, character in CHINESE.items():
        rows = [row.replace(word, character) for row in rows]
    return run_on(folder, rows, train__validate_every_steps=3)


def marked_run(folder, corpus):
    """0.9.0 trained [noise] as a word, and scored it as one."""
    rows = [f"{row} [noise]" for row in tone_rows(folder, corpus)]
    return run_on(folder, rows, train__validate_every_steps=3)


def restored(run, fixture, *, has_its_sets=True):
    stored = FIXTURES / fixture
    (checkpoint,) = stored.glob("step-*")
    shutil.copytree(checkpoint, run.exp_dir / "checkpoints" / checkpoint.name)
    if (stored / "sets.json").exists():
        shutil.copy(stored / "sets.json", run.exp_dir)
    if has_its_sets:
        shutil.copytree(stored / "prepared", run.folder / "data/prepared/custom")
    return run


def training_set(run):
    found = find_training_set(
        run.folder / "data/prepared/custom", run.state()["plan"]["fingerprint"]
    )
    return {found.id(row): (found.text(row), found.milliseconds[row]) for row in range(len(found))}


@pytest.mark.parametrize("has_its_sets", [True, False])
def test_a_run_of_0_1_0_goes_on_with_the_audio_and_the_letters_that_it_had_lost(
    tmp_path, corpus, has_its_sets
):
    run = restored(misread_run(tmp_path, corpus), "misread-0.1.0", has_its_sets=has_its_sets)
    tokenizer = (run.checkpoint() / "tokenizer.model").read_bytes()
    run.here("prepare.py", recipe=CUSTOM).here()
    rows = training_set(run)
    assert rows["memo"][0] == "DO" and rows["opposed"][0] == "COL·LECCIÓ"
    assert rows["talk"][0] == "IN MAẞEN" and rows["talk"][1] > 3000
    assert len(run.events("data_changed")) == 1 and not run.events("repair")
    assert {"weights", "optimizer state", "schedule"} < set(run.events("resume")[0]["kept"])
    expected = json.loads((FIXTURES / "misread-0.1.0/expected.json").read_text())
    assert run.column("step") == [5, 6, 7, 8]
    assert run.column("lr")[0] == pytest.approx(expected["lr"][4])
    assert (run.checkpoint() / "tokenizer.model").read_bytes() == tokenizer


def test_opposed_channels_are_a_correction_and_chinese_is_ranked_by_characters(tmp_path, corpus):
    run = restored(chinese_run(tmp_path, corpus), "chinese-0.1.0", has_its_sets=False)
    before = run.state()
    run.here()
    after = run.state()
    (event,) = run.events("data_changed")
    assert after["plan"]["fingerprint"] == before["plan"]["fingerprint"]
    assert "opposed" in event["message"]
    assert before["meters"]["best_step"] == 3 and after["meters"]["since_step"] == 3
    assert after["best_by"] == "cer" and all(best["step"] > 3 for best in after["best"].values())


@pytest.fixture(scope="module")
def corrected_at_once(tmp_path_factory, corpus):
    """The run with markers, taken to its end in one start."""
    run = marked_run(tmp_path_factory.mktemp("corrected"), corpus)
    return restored(run, "markers-0.9.0").here()


@pytest.mark.parametrize("has_its_sets", [True, False])
def test_a_run_of_0_9_0_loses_its_markers_from_the_start_of_its_epoch_and_is_then_exact(
    tmp_path, corpus, corrected_at_once, has_its_sets
):
    run = restored(marked_run(tmp_path, corpus), "markers-0.9.0", has_its_sets=has_its_sets)
    before = run.state()
    assert before["progress"]["update"] == 1 and before["meters"]["best_step"] == 3
    run.here(train__max_steps=4)
    added = {"epochs_since_step": 0, "validated_step": 4, "stalls": 0}
    assert run.state()["progress"] == before["progress"] | added | {"step": 4}
    assert run.state()["best"]["wer"]["step"] == 4
    assert not any("NOISE" in text for text, _ in training_set(run).values())
    assert_identical(run.here(), corrected_at_once)
    assert len(run.events("data_changed")) == 1


def test_a_finished_run_is_left_as_it_is(tmp_path, corpus):
    run = restored(marked_run(tmp_path, corpus), "markers-0.9.0")
    record = (run.exp_dir / "sets.json").read_text()
    run.here(train__max_steps=3)
    assert not run.events("data_changed") and run.status["best_wer"] == 100
    assert (run.exp_dir / "sets.json").read_text() == record


@pytest.mark.parametrize(
    "change", ["text", "word", "added row", "removed row", "audio", "filter", "seed"]
)
def test_what_the_user_has_changed_is_refused_also_beside_a_correction(tmp_path, corpus, change):
    run = restored(marked_run(tmp_path, corpus), "markers-0.9.0")
    table = tmp_path / "tones/all.csv"
    rows = table.read_text().splitlines()
    if change == "text":
        rows[1] = rows[1].replace("FA", "DO")
    elif change == "word":
        rows[1] = rows[1].replace("FA FA", "FA")
    elif change == "added row":
        rows.append("1-1-0015.flac,DO")
    elif change == "removed row":
        del rows[1]
    elif change == "audio":
        shutil.copy(tmp_path / "tones/1-1-0020.flac", tmp_path / "tones/1-1-0000.flac")
    else:
        run.overrides |= {"seed": 1} if change == "seed" else {"data.min_seconds": 1.02}
    table.write_text("\n".join(rows))
    assert "checkpoint.reset_dataloader=true" in run.here(expect=2).output


def test_an_edit_is_refused_without_the_former_set_if_nothing_can_have_been_misread(
    tmp_path, own_corpus
):
    run = Run(tmp_path, own_corpus, **SMALL)
    shutil.copytree(FIXTURES / "recipes-0.9.0/librispeech/step-00000004", run.checkpoint(4))
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("DO", "RE", 1))
    assert "checkpoint.reset_dataloader=true" in run.here(expect=2).output


def plain_run(folder, corpus, *, has_its_sets=True):
    """0.9.0 read these files rightly."""
    stored = FIXTURES / "run-0.9.0"
    tones = shutil.copytree(corpus / "train/1/1", folder / "tones")
    lines = (tones / "1-1.trans.txt").read_text().splitlines()
    options = {"model__attention_locality": 2, "optim__lr": 0.003, "data__io_retry_seconds": 0}
    run = run_on(folder, [f"{x[:8]}.flac,{x[9:]}" for x in lines], **options)
    shutil.copytree(stored / "exp", run.exp_dir)
    if has_its_sets:
        shutil.copytree(stored / "prepared", folder / "data/prepared/custom")
    return run


def late_video(samples):
    return film(samples, "matroska", picture=frames_until(1), due=delayed(-1, 0.5), codec="flac")


def surround(samples):
    return encode(np.tile(samples, (6, 1)), 16_000, "flac", "flac", "5.1")


@pytest.mark.parametrize("has_its_sets", [True, False])
@pytest.mark.parametrize(("rewrite", "milliseconds"), [(late_video, 1500), (surround, 1000)])
def test_a_late_track_and_a_surround_mix_are_corrections(
    tmp_path, corpus, rewrite, milliseconds, has_its_sets
):
    run = plain_run(tmp_path, corpus, has_its_sets=has_its_sets)
    path = tmp_path / "tones/1-1-0000.flac"  # 0.9.0 gave either file this one's length.
    path.write_bytes(rewrite(soundfile.read(path, dtype="float32")[0]))
    run.here(train__max_steps=10)
    assert len(run.events("data_changed")) == 1
    assert training_set(run)["1-1-0000"][1] == milliseconds


def test_a_late_track_with_other_sound_is_the_users_change(tmp_path, corpus):
    run = plain_run(tmp_path, corpus)
    other = soundfile.read(tmp_path / "tones/1-1-0020.flac", dtype="float32")[0]
    (tmp_path / "tones/1-1-0000.flac").write_bytes(late_video(other))
    assert "checkpoint.reset_dataloader=true" in run.here(train__max_steps=10, expect=2).output


def test_a_run_of_0_9_0_keeps_its_set_though_a_recording_has_gone(tmp_path, corpus):
    run = plain_run(tmp_path, corpus)
    (tmp_path / "tones/1-1-0007.flac").unlink()
    before = run.state()
    run.here(train__max_steps=10)
    assert run.state()["plan"]["fingerprint"] == before["plan"]["fingerprint"]
    assert run.events("set_aside") and not run.events("data_changed")
    assert run.state()["meters"]["since_step"] == 0
