import shutil
import threading

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from asr_core.audio import Unreadable
from asr_core.data import (
    Augmentation,
    DataConfig,
    NoiseMixer,
    SpecAugmentConfig,
    Utterance,
    prepare_set,
)
from asr_core.data.load.plan import item_at
from asr_core.data.load.reader import Reader
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.tokenizer import Tokenizer, TokenizerConfig
from tests.speech import audio_of


def make_reader(folder, augmentation=None, retry_seconds=0.0):
    paths = sorted(folder.glob("train/*/*/*.flac"))
    config = DataConfig(prepared_dir=str(folder.parent / "prepared"))
    manifest = prepare_set(config, "train", [Utterance(path.stem, path, "DO") for path in paths])
    tokenizer = Tokenizer.train(["DO"], TokenizerConfig("char"))
    extractor = build_extractor(FeatureConfig())
    return Reader(manifest, extractor, tokenizer, augmentation or Augmentation(), 0, retry_seconds)


def read(reader, row=0, speed=1.0, epoch=None):
    return reader.read(item_at(reader.manifest, row, speed, epoch), lambda: None)


def test_augmentation_depends_on_epoch_and_utterance_alone(own_corpus):
    noise = NoiseMixer(own_corpus / "dev", probability=1, snr_db=(10, 20))
    masks = SpecAugmentConfig(probability=1, time_warp=5).apply
    reader = make_reader(own_corpus, Augmentation(waveform=noise, features=masks))
    first = read(reader, epoch=1).features
    assert not np.array_equal(read(reader, epoch=2).features, first)
    assert np.array_equal(read(reader, epoch=1).features, first)
    assert np.array_equal(read(reader).features, read(make_reader(own_corpus)).features)
    assert [len(read(reader, 0, speed, 1).features) for speed in (0.9, 1, 1.1)] == [111, 100, 91]


def test_noise_is_mixed_at_the_stated_ratio(own_corpus):
    speech = np.random.default_rng(0).normal(0, 0.1, 80_000).astype(np.float32)
    mixed = NoiseMixer(own_corpus / "dev", probability=1, snr_db=(10, 10))(speech, 8000)
    assert np.mean(speech**2) / np.mean((mixed - speech) ** 2) == pytest.approx(10, rel=1e-3)


@given(st.integers(5, 400), st.integers(0, 12), st.integers(1, 120), st.floats(0, 1))
def test_spec_augment_takes_any_length_and_keeps_to_its_fraction(frames, masks, width, fraction):
    config = SpecAugmentConfig(1, 0, 0, 27, masks, width, fraction)
    features = torch.randn(frames, 8)
    assert (config.apply(features) != features).any(dim=1).sum() <= frames * fraction


@pytest.mark.parametrize(("kind", "rate"), [("wav", 48_000), ("mp3", 44_100), ("ogg", 22_050)])
def test_any_format_rate_and_channels_give_the_features_of_the_mean(own_corpus, kind, rate):
    expected = read(make_reader(own_corpus), 20).features
    path = audio_of(own_corpus, "1-1-0020")
    right = resample_poly(soundfile.read(path)[0], rate, 16_000)
    soundfile.write(path, np.stack([0 * right, 2 * right], 1), rate, format=kind)
    shutil.rmtree(own_corpus.parent / "prepared")
    features = read(make_reader(own_corpus), 20).features
    is_tone = expected > 2
    assert features.shape == expected.shape and is_tone.sum() > 200
    assert np.abs(features - expected)[is_tone].mean() < 0.1


def test_a_flac_file_that_is_halved_after_preparation_is_unreadable(own_corpus):
    reader = make_reader(own_corpus)
    path = audio_of(own_corpus, "1-1-0000")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = read(reader)
    assert isinstance(result, Unreadable) and path.name in result.reason
    assert not result.storage_gone


def test_a_passing_io_error_is_retried(own_corpus):
    reader = make_reader(own_corpus, retry_seconds=20)
    path = audio_of(own_corpus, "1-1-0000")
    away = path.rename(path.with_suffix(".away"))
    threading.Timer(0.5, away.rename, [path]).start()
    assert "No such file" in read(reader).recovered_from


def test_storage_that_returns_while_it_is_being_probed_costs_no_utterance(own_corpus, monkeypatch):
    reader = make_reader(own_corpus)
    away = own_corpus.rename(own_corpus.with_name("away"))
    probe = reader._storage_is_gone
    monkeypatch.setattr(reader, "_storage_is_gone", lambda: away.rename(own_corpus) and probe())
    assert "No such file" in read(reader).recovered_from


def test_vanished_storage_is_told_from_one_missing_file(own_corpus):
    reader = make_reader(own_corpus)
    audio_of(own_corpus, "1-1-0000").unlink()
    assert not read(reader).storage_gone
    shutil.rmtree(own_corpus)
    assert read(reader).storage_gone
