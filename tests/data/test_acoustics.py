import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from asr_core.data import Augmentation, DataConfig, NoiseMixer, Utterance, prepare_training
from asr_core.errors import Refused
from asr_core.features.noise import Reverberator
from tests.support import Run, assert_same_objective

SPEECH = np.random.default_rng(0).normal(0, 0.1, 4000).astype(np.float32)


def write_echo(path, rate=16_000):
    """The direct sound comes after 10 ms, and an echo of half its strength 20 ms later."""
    response = np.zeros(rate // 5)
    response[[rate // 100, 3 * rate // 100]] = 0.5, 0.25
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, response, rate)
    return path.parent


def waveform_change(folder, corpus, own=None, **settings):
    utterances = [Utterance("a", next(corpus.rglob("*.flac")), "DO")]
    config = DataConfig(prepared_dir=str(folder / "prepared"), **settings)
    sets = {"train": utterances, "dev": utterances, "augmentation": Augmentation(waveform=own)}
    return prepare_training(config, None, **sets).augmentation.waveform


@pytest.mark.parametrize(("rate", "tolerance"), [(16_000, 1e-5), (48_000, 0.03)])
def test_reverberation_keeps_the_length_the_level_and_the_timing(tmp_path, rate, tolerance):
    reverberate = Reverberator(write_echo(tmp_path / "room.wav", rate), probability=1)
    expected = SPEECH + 0.5 * np.pad(SPEECH, (320, 0))[: len(SPEECH)]
    expected *= np.linalg.norm(SPEECH) / np.linalg.norm(expected)
    assert np.allclose(reverberate(SPEECH, 16_000), expected, atol=tolerance)
    assert not reverberate(0 * SPEECH, 16_000).any()


def test_noise_among_the_impulse_responses_is_refused(tmp_path):
    soundfile.write(write_echo(tmp_path / "room.wav") / "hum.wav", SPEECH, 16_000)
    with pytest.raises(Refused, match=r"hum\.wav is no impulse response"):
        Reverberator(tmp_path, probability=1)


def test_the_settings_reach_any_recipe_and_noise_comes_once_and_last(tmp_path, corpus):
    def ratio(change, clean=SPEECH):
        return np.mean(clean**2) / np.mean((change(SPEECH, 16_000) - clean) ** 2)

    (tmp_path / "noise").mkdir()
    (tmp_path / "noise/linked").symlink_to(corpus / "dev")
    (tmp_path / "noise/._a.wav").write_text("what macOS leaves")
    noise = {"noise_dir": str(tmp_path / "noise"), "noise_probability": 1, "noise_snr_db": [10, 10]}
    rooms = write_echo(tmp_path / "rooms/a.wav")
    both = waveform_change(tmp_path, corpus, **noise, rir_dir=str(rooms), rir_probability=1)
    reverberant = Reverberator(rooms, probability=1)(SPEECH, 16_000)
    assert ratio(both, reverberant) == pytest.approx(10, rel=1e-3)
    own = NoiseMixer(Path(noise["noise_dir"]), probability=1, snr_db=(20, 20))
    assert ratio(waveform_change(tmp_path, corpus, own, **noise)) == pytest.approx(100, rel=1e-3)
    assert waveform_change(tmp_path, corpus, **noise, augment=False) is None

    random.seed(0)
    sometimes = waveform_change(tmp_path, corpus, rir_dir=str(rooms), rir_probability=0.25)
    assert 15 < sum(sometimes(SPEECH, 16_000) is not SPEECH for _ in range(100)) < 35
    with pytest.raises(Refused, match="which is no folder"):
        waveform_change(tmp_path, corpus, noise_dir=str(tmp_path / "nosie"))


def test_neither_a_resume_nor_a_split_changes_the_draws(tmp_path, corpus, without_dropout):
    def start(name):
        shutil.copytree(corpus / "dev", tmp_path / name / "noise")
        write_echo(tmp_path / name / "rooms/a.wav")
        return Run(tmp_path / name, corpus, model__dropout=0, train__max_steps=4)

    folders = {"data__noise_dir": "noise", "data__rir_dir": "rooms"}
    whole = start("whole").here(**folders)
    assert whole.column("loss")[0] != pytest.approx(without_dropout.column("loss")[0], rel=1e-3)
    pieces = start("pieces").here(**folders, train__max_steps=2)
    pieces.folder = tmp_path  # The run keeps its folders, also for a command from elsewhere.
    pieces.here(train__micro_batch_seconds=2)
    assert pieces.column("micro_batches")[-1] > 1
    assert_same_objective(pieces, whole)
