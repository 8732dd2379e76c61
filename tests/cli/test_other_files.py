"""No command deletes or overwrites what it has not written itself."""

import json
import os
import shutil
import stat

import pytest
from matplotlib.figure import Figure

from asr_core.errors import Refused
from asr_core.storage import files
from tests.inference.beeping import record
from tests.support import asr


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def add_notes(folder):
    (folder / ".git").mkdir()
    (folder / ".git/HEAD").write_text("main")
    (folder / "README.md").write_text("a model card")


def has_notes(folder):
    return (folder / ".git/HEAD").is_file() and (folder / "README.md").read_text() == "a model card"


def averaged_steps(folder):
    return [each["step"] for each in json.loads((folder / "state.json").read_text())["averaged"]]


@pytest.mark.parametrize("held", ["another run's average", "an export", "an edited average"])
def test_an_average_replaces_no_other_model(tmp_path, unbroken, without_dropout, held):
    folder = tmp_path / "release"
    if held == "an export":
        asr("export", unbroken.exp_dir, folder)
    else:
        source = unbroken if held == "an edited average" else without_dropout
        asr("average", source.exp_dir, "--last=2", "-o", folder)
    if held == "an edited average":
        (folder / "model.py").write_text("# Mine.")
    add_notes(folder)
    before = contents(folder)
    assert "in use" in asr("average", unbroken.exp_dir, "--last=3", "-o", folder, expect=2)
    assert contents(folder) == before


def test_an_average_is_renewed_beside_the_users_files(tmp_path, unbroken):
    asr("average", unbroken.exp_dir, "--last=2", "-o", tmp_path / "mean")
    add_notes(tmp_path / "mean")
    asr("average", unbroken.exp_dir, "--last=3", "-o", tmp_path / "mean")
    assert averaged_steps(tmp_path / "mean") == [6, 7, 8] and has_notes(tmp_path / "mean")
    assert "whole" in asr("inspect", tmp_path / "mean")


def test_decoding_keeps_what_others_put_among_its_averages_and_results(
    tmp_path, unbroken, without_dropout
):
    run = unbroken.copy(tmp_path)
    average = run.exp_dir / "averages/last-2"
    asr("export", without_dropout.exp_dir, average)
    export = contents(average)
    run.here("decode.py", decode__average=2)
    assert contents(run.exp_dir / "averages/last-2~1") == export

    folders = [average, run.exp_dir / "decode/dev/greedy"]
    for folder in folders:
        add_notes(folder)
    run.here(train__max_steps=9).here("decode.py", decode__average=2)
    assert run.result("greedy")["averaged_steps"] == [8, 9] and all(map(has_notes, folders))


def test_a_file_that_appears_during_a_long_write_stays(tmp_path):
    with files.add_files_to(tmp_path) as scratch:
        (scratch / "model.onnx").write_text("ours")
        add_notes(tmp_path)
    assert has_notes(tmp_path) and (tmp_path / "model.onnx").read_text() == "ours"
    with pytest.raises(Refused, match="in the way"), files.add_files_to(tmp_path) as scratch:
        (scratch / "README.md").write_text("ours")
    assert has_notes(tmp_path) and len(list(tmp_path.iterdir())) == 3


def test_an_export_fills_the_empty_folder_that_it_is_given(tmp_path, unbroken, monkeypatch):
    (tmp_path / "here").mkdir(mode=0o700)
    monkeypatch.chdir(tmp_path / "here")
    asr("export", unbroken.exp_dir, ".")
    assert "state.json" in os.listdir() and stat.S_IMODE(os.stat(".").st_mode) == 0o700


@pytest.fixture
def blank_picture(monkeypatch):
    """Drawing the curves takes longer than all the rest of a report."""
    monkeypatch.setattr("asr_core.cli.report.draw_curves", lambda runs: Figure(figsize=(1, 1)))


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_report_replaces_its_own_picture_alone(tmp_path, unbroken, blank_picture, suffix):
    picture = tmp_path / f"figure.{suffix}"
    for _ in range(2):
        asr("report", unbroken.exp_dir, "-o", picture)
    picture.write_text("a figure of the paper")
    assert "--picture" in asr("report", unbroken.exp_dir, "-o", picture, expect=2)
    assert picture.read_text() == "a figure of the paper"


def test_a_report_finds_a_free_name_by_default(tmp_path, unbroken, blank_picture, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.png").write_text("mine")
    for _ in range(2):
        assert "report-2.png" in asr("report", unbroken.exp_dir)
    assert (tmp_path / "report.png").read_text() == "mine"


def test_the_demo_does_not_go_on_with_somebodys_run(tmp_path, unbroken):
    run = unbroken.copy(tmp_path)
    assert "not the demo's" in asr("demo", "--dir", tmp_path, expect=2)
    assert contents(run.exp_dir) == contents(unbroken.exp_dir)


def test_transcripts_follow_the_contents_of_audio_and_hotwords_not_their_times(tmp_path, trained):
    audio, other, hotwords = (tmp_path / name for name in ("a.wav", "b.wav", "hotwords"))
    record(audio, ["DO RE MI"])
    record(other, ["MI RE DO"])
    hotwords.write_text("DO\n")
    command = ["transcribe", trained.exp_dir, audio, "--hotwords", hotwords, "-o", tmp_path / "out"]
    asr(*command)
    for path in (audio, hotwords):
        os.utime(path, (1, 1))
    assert "Wrote 0 files" in asr(*command)

    shutil.copyfile(other, audio)
    os.utime(audio, (1, 1))
    assert "Wrote 1 files" in asr(*command)
    assert (tmp_path / "out/a.txt").read_text() == "a\tMI RE DO\n"
    hotwords.write_text("RE\n")
    os.utime(hotwords, (1, 1))
    assert "Wrote 1 files" in asr(*command)
