"""What is kept of a recording follows its file, also when the name stays."""

import os
import shutil

import numpy as np
import pytest
import soundfile

from asr_core.data import DataConfig, Utterance, find_overlap, prepare_set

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
