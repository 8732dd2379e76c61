"""What is kept of a recording follows its file, also when the name stays."""

import os
import shutil

import numpy as np
import pytest
import soundfile

from asr_core.data import (
    Augmentation,
    DataConfig,
    Utterance,
    find_overlap,
    prepare_set,
    prepare_training,
)
from asr_core.tokenizer import TokenizerConfig

RATE = 16_000


def write_noise(path, seconds=1.0, channels=1, seed=0):
    path.parent.mkdir(exist_ok=True)
    shape = round(seconds * RATE), channels
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, shape), RATE)
    return path


@pytest.fixture
def prepare(tmp_path):
    config = DataConfig(prepared_dir=str(tmp_path / "prepared"))
    return lambda *utterances: prepare_set(config, "test", utterances)


def test_a_sets_identity_goes_by_its_audio_and_not_by_where_that_lies(tmp_path, prepare):
    path = write_noise(tmp_path / "clean/a.wav", channels=2)
    first = prepare(Utterance("a", path, "GO")).identity()
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    assert prepare(Utterance("a", copy, "GO")).identity() == first

    others = [prepare(Utterance("a", path, "GO", channel=1)).identity()]
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(write_noise(path, channels=2, seed=1), ns=times)
    others.append(prepare(Utterance("a", path, "GO")).identity())
    assert len({first, *others}) == 3


def test_the_overlap_names_the_same_audio_and_copies_of_it(tmp_path, prepare):
    a, b, c, copy = (write_noise(tmp_path / f"{name}.wav") for name in ("a", "b", "c", "copy"))
    train = prepare(Utterance("a", a, "GO"), Utterance("b", b, "STOP"))
    test = prepare(Utterance("x", a, "NO"), Utterance("b", copy, "STOP"), Utterance("c", c, "GO"))
    assert find_overlap(test, train) == ["b", "x"]


def test_a_set_follows_a_recording_of_another_length_or_with_other_channels(tmp_path):
    path = write_noise(tmp_path / "a.wav")
    train = [Utterance("a", path, "GO"), Utterance("b", write_noise(tmp_path / "b.wav"), "GO" * 20)]
    config = DataConfig(prepared_dir=str(tmp_path / "prepared"), max_seconds=3, max_left_out=1)

    def shape():
        """The long text makes this a copy of the set, which must follow too."""
        how = {"dev": train, "augmentation": Augmentation(), "frame_rate": 25}
        data = prepare_training(config, TokenizerConfig("char"), train=train, **how)
        return data.train.cut(0).load_audio().shape

    assert shape() == (1, RATE)
    write_noise(path, channels=2)
    assert shape() == (2, RATE)
    write_noise(path, seconds=2)
    assert shape() == (1, 2 * RATE)


def test_a_recording_that_was_too_long_is_taken_once_it_has_been_cut(tmp_path):
    train = [Utterance(x, write_noise(tmp_path / f"{x}.wav", 2), "") for x in ("a", "b")]
    config = DataConfig(prepared_dir=str(tmp_path / "prepared"), max_seconds=1.5)
    for count, each in enumerate(train, 1):
        write_noise(each.audio)
        data = prepare_training(config, None, train=train, dev=train, augmentation=Augmentation())
        assert len(data.train) == count


def test_a_copied_corpus_is_not_prepared_again_but_a_deleted_file_is_noticed(tmp_path, prepare):
    listed = [Utterance(x, write_noise(tmp_path / f"{x}.wav"), "GO") for x in ("a", "b", "c")]
    cuts = prepare(*listed).folder / "cuts.jsonl"
    made = cuts.stat().st_mtime_ns
    os.utime(listed[0].audio, ns=(1, 1))
    assert prepare(*listed).folder == cuts.parent and cuts.stat().st_mtime_ns == made
    listed[0].audio.unlink()
    assert list(prepare(*listed).unreadable) == ["a"]
    for each in listed[1:]:  # as when the storage is away, or only the texts have been kept
        each.audio.unlink()
    assert len(prepare(*listed)) == 3


def test_a_command_is_run_again_only_when_a_file_that_it_names_has_changed(tmp_path, prepare):
    path = write_noise(tmp_path / "my audio/a.wav")
    runs = tmp_path / "runs.txt"
    runs.touch()
    piped = Utterance("a", tmp_path, "GO", command="echo run >>runs.txt; cat 'my audio/a.wav'")
    prepare(piped)
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(write_noise(path, seed=1), ns=times)
    assert prepare(piped).audio_path(0).read_bytes() == path.read_bytes()
    path.unlink()
    assert len(prepare(piped)) == 1 and runs.read_text().split() == ["run", "run"]
