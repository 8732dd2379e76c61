import shutil
from concurrent.futures import ThreadPoolExecutor

import lhotse
import pytest
import soundfile

from asr_core.data import read_lines
from asr_core.errors import Refused
from asr_core.tokenizer import TextConfig, TokenizerConfig
from tests.speech import SPEECH, audio_of, needs_speech
from tests.support import load_recipe

recipe = load_recipe("librispeech")


def prepare(corpus, folder, **options):
    parts = {"train": ["train"], "dev": ["dev"]}
    config = recipe.DataConfig(str(corpus), str(folder / "prepared"), **parts, **options)
    return recipe.training_data(config, TextConfig(), TokenizerConfig("char"))


def test_lhotse_reads_the_manifest_and_the_index_agrees(corpus, tmp_path):
    train = prepare(corpus, tmp_path).train
    cuts = list(lhotse.load_manifest_lazy(train.folder / "cuts.jsonl"))
    lhotse.validate(cuts[3], read_data=True)
    assert [train.cut(row) for row in range(24)] == cuts
    assert train.milliseconds.tolist() == [round(cut.duration * 1000) for cut in cuts]


def test_preparation_is_shared_and_redone_only_when_its_inputs_change(own_corpus, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: prepare(own_corpus, tmp_path).train.folder, range(3)))
    made = (folder / "cuts.jsonl").stat().st_mtime_ns
    first = prepare(own_corpus, tmp_path).train
    assert (first.folder / "cuts.jsonl").stat().st_mtime_ns == made
    assert len(prepare(own_corpus, tmp_path, max_seconds=1.52, max_left_out=1).train) == 11
    moved = shutil.move(own_corpus, tmp_path / "moved")
    assert prepare(moved, tmp_path).train.fingerprint == first.fingerprint
    listing = moved / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("DO", "SO"))
    assert prepare(moved, tmp_path).train.fingerprint != first.fingerprint


def test_an_unreadable_file_is_listed_and_taken_in_once_repaired(own_corpus, tmp_path):
    path = audio_of(own_corpus, "1-1-0003")
    content = path.read_bytes()
    path.write_bytes(b"not audio")
    assert list(prepare(own_corpus, tmp_path).train.unreadable) == ["1-1-0003"]
    path.write_bytes(content)
    assert len(prepare(own_corpus, tmp_path).train) == 24


def test_half_a_wav_file_is_listed_but_one_written_to_a_pipe_is_kept(own_corpus, tmp_path):
    halved, piped = (audio_of(own_corpus, name) for name in ("1-1-0000", "1-1-0001"))
    soundfile.write(halved, [0.1] * 16_000, 16_000, format="WAV")
    whole = halved.read_bytes()
    halved.write_bytes(whole[:16_000])
    piped.write_bytes(whole[:40] + b"\xff\xff\xff\x7f" + whole[44:])
    assert list(prepare(own_corpus, tmp_path).train.unreadable) == ["1-1-0000"]


def test_filters_that_leave_nothing_are_refused(corpus, tmp_path):
    with pytest.raises(Refused, match=r"train set is empty.*data\.min_seconds"):
        prepare(corpus, tmp_path, min_seconds=30)


@pytest.mark.parametrize(("line", "message"), [("1-1-0001 DO", "twice"), ("1-1-9", r"\.txt:25")])
def test_a_bad_transcript_line_is_refused(own_corpus, tmp_path, line, message):
    with (own_corpus / "train/1/1/1-1.trans.txt").open("a") as listing:
        listing.write(line)
    with pytest.raises(Refused, match=message):
        prepare(own_corpus, tmp_path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_text_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes(newline.join(["a É ", "", "b"]).encode(encoding))
    assert list(read_lines(path)) == [(f"{path}:1", "a É"), (f"{path}:3", "b")]


def test_a_legacy_encoding_is_refused_by_line(tmp_path):
    (tmp_path / "text").write_bytes("a\nb É x".encode("latin-1"))
    with pytest.raises(Refused, match=r"text:2 .*UTF-8"):
        list(read_lines(tmp_path / "text"))


@needs_speech
def test_an4s_dev_speakers_are_held_out(tmp_path, monkeypatch):
    an4 = load_recipe("an4")
    config = an4.DataConfig(str(SPEECH / "an4"), str(tmp_path))
    monkeypatch.setattr("asr_core.data.prepare_training", lambda *_, train, dev, **__: (train, dev))
    train, dev = an4.training_data(config, TextConfig(), None)
    train_speakers = {utterance.speaker for utterance in train}
    dev_speakers = {utterance.speaker for utterance in dev}
    assert (len(train_speakers), len(dev_speakers)) == (67, 7)
    assert not train_speakers & dev_speakers
    assert len(train) + len(dev) == 948
    assert not any("<" in utterance.text for utterance in train)
