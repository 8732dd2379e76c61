"""Names up to the file system's limit work wherever a longer one is made from them."""

import os

import pytest
import soundfile

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import DataConfig, prepare_set
from asr_core.storage import cache, files, locks
from asr_core.text import TextConfig
from tests.corpora.support import table_of
from tests.inference.beeping import RATE, say
from tests.support import asr

NAMES = {"ascii": "x" * 255, "chinese": "語" * 85, "not unicode": os.fsdecode(b"\xe9" * 255)}


@pytest.fixture(params=NAMES)
def longest(request, tmp_path):
    return tmp_path / NAMES[request.param]


def test_a_file_is_written_and_can_be_moved_aside(longest):
    for text in ("first", "second"):
        files.write_text(longest, text)
        longest.rename(files.free_name(longest))
    assert sorted(path.read_text() for path in longest.parent.iterdir()) == ["first", "second"]


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_folder_is_locked_made_and_replaced(longest, monkeypatch, has_flock):
    monkeypatch.setattr(locks.Lock, "_has_flock", lambda _: has_flock)
    cache.get_or_create(longest, "a", lambda path: path.write_text("old"))
    path = cache.get_or_create(
        longest, "a", lambda x: x.write_text("new"), is_current=lambda _: False
    )
    assert path.read_text() == "new"


def test_a_set_may_have_a_long_name(tmp_path):
    soundfile.write(tmp_path / "a.wav", say("DO"), RATE)
    table = table_of(tmp_path, {"path": "a.wav", "text": "DO"})
    listing = read_corpus([table], TextConfig(), ReadOptions())
    config = DataConfig(prepared_dir=str(tmp_path / "prepared"))
    assert prepare_set(config, NAMES["chinese"], listing).text(0) == "DO"


def test_each_recording_gets_its_own_outputs_once(trained, tmp_path):
    (tmp_path / "in").mkdir()
    stems = {text: "語" * 83 + text for text in ("DO", "RE")}  # 251 bytes
    for text, stem in stems.items():
        soundfile.write(tmp_path / "in" / f"{stem}.wav", say(text), RATE)
    command = "transcribe", trained.exp_dir, tmp_path / "in", "-o", tmp_path / "out"
    asr(*command, "--format=srt", "--format=json")
    for text, stem in stems.items():
        assert text in (tmp_path / "out" / f"{stem}.srt").read_text()
    assert len(list((tmp_path / "out").glob("語*~*.json"))) == 2
    assert "Wrote 0 files" in asr(*command, "--format=srt", "--format=json")
