import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import pysubs2
import pytest
from tqdm import tqdm

from asr_core.cli import recognition
from asr_core.cli.transcribe import transcribe_files
from tests.inference.beeping import record
from tests.support import asr

SAID = {"a.wav": "DO RE MI", "b/a.flac": "FA FA RE", "b/é 1.wav": "MI DO", "b/é 1.ogg": "RE FA DO"}


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "archive/b").mkdir(parents=True)
    for name, text in SAID.items():
        record(tmp_path / "archive" / name, [text])
    (tmp_path / "archive/notes.txt").write_text("no recording")
    return tmp_path / "archive"


def subtitles(folder):
    paths = folder.rglob("*.srt")
    return {str(x.relative_to(folder)): pysubs2.load(x)[0].plaintext for x in paths}


def test_a_folder_is_mirrored_and_a_rerun_does_only_what_is_new(tmp_path, trained, archive):
    def rerun(*more, expect=0):
        return asr(
            "transcribe", trained.exp_dir, archive, "--format=srt", "-o", out, *more, expect=expect
        )

    out = tmp_path / "out"
    (archive / "a broken.mp3").write_text("no audio")
    printed = rerun(expect=2)
    assert "a broken.mp3" in printed and "1 of the 5 files" in printed
    names = ["a.srt", "b/a.srt", "b/é 1.wav.srt", "b/é 1.ogg.srt"]
    assert subtitles(out) == dict(zip(names, SAID.values(), strict=True))
    (archive / "a broken.mp3").unlink()
    assert "Wrote 0 files" in rerun() and "4 were done before" in rerun("--device=cpu")

    record(archive / "a.wav", ["FA MI RE DO"])
    (out / "b/a.srt").unlink()
    with (out / ".transcribed.jsonl").open("a") as file:
        file.write('\n{"output": "torn')
    assert "Wrote 2 files" in rerun() and subtitles(out)["a.srt"] == "FA MI RE DO"
    assert "Wrote 4 files" in rerun("--format=json")
    assert json.loads((out / "b/a.json").read_text())["text"] == SAID["b/a.flac"]

    (out / "a.srt").write_text((out / "a.srt").read_text().replace("FA", "Corrected"))
    printed = rerun("--method=prefix_beam")
    assert "Wrote 3 files" in printed and "Kept 1 that were edited" in printed
    assert subtitles(out)["a.srt"] == "Corrected MI RE DO"


def test_the_transcript_of_another_recording_is_not_overwritten(tmp_path, trained, archive):
    command = ["transcribe", trained.exp_dir, "-o", tmp_path / "out"]
    asr(*command, archive / "a.wav")
    record(other := archive / "b/a.wav", ["MI RE DO"])  # of the same size, and given the same time
    shutil.copystat(archive / "a.wav", other)
    assert "is the transcript of" in asr(*command, other, expect=2)
    assert "1 were done" in asr(*command, archive.rename(tmp_path / "moved") / "a.wav")
    assert (tmp_path / "out/a.txt").read_text() == "a\tDO RE MI\n"


def test_without_a_folder_to_write_to_the_results_are_printed(trained, archive):
    command = ["transcribe", trained.exp_dir]
    two = [archive / "b/é 1.wav", archive / "a.wav"]
    records = map(json.loads, asr(*command, archive, "--format=json").splitlines())
    assert {x["name"]: x["text"] for x in records} == {str(archive / k): x for k, x in SAID.items()}
    rows = [line.split() for line in asr(*command, *two, "--format=ctm").splitlines()]
    assert [row[0] + row[4] for row in rows] == ["aDO", "aRE", "aMI", "é_1MI", "é_1DO"]
    assert asr(*command, two[1], "--format=vtt").startswith("WEBVTT\n\n00:00:00.")
    assert asr(*command, two[1], "--times") == "a\t0.00\t1.50\tDO RE MI\na\t1.50\t2.50\t\n"
    assert "--output" in asr(*command, *two, "--format=srt", expect=2)
    (archive / "empty").mkdir()
    printed = asr(*command, archive / "empty", two[1], expect=2)
    assert "holds no file" in printed and "a\tDO RE MI\n" in printed


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_progress_bar_that_stays_out_of_the_results(
    trained, archive, monkeypatch
):
    monkeypatch.setattr(recognition, "tqdm", partial(tqdm, mininterval=0, miniters=1))
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(Terminal()) as terminal:
        defaults = dict.fromkeys(["formats", "output", "raw_rate", "min_confidence"])
        transcribe_files(trained.exp_dir, [archive], times=False, **defaults)
    assert "100%" in terminal.getvalue() and "file 4 of 4" in terminal.getvalue()
    texts = [line.split("\t")[1] for line in printed.getvalue().splitlines()]
    assert sorted(texts) == sorted(SAID.values())
