"""The device's front end against the workers'."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from lhotse import Fbank, NumpyFilesWriter, Recording, SupervisionSegment
from torch import nn

from asr_core.accelerate.front_end import explain_unsupported
from asr_core.accelerate.static_shape import StaticShape
from asr_core.data import Augmentation, NoiseMixer, SpecAugmentConfig
from asr_core.data.load.loading import load
from asr_core.data.load.plan import item_at
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from tests.accelerate.parts import CPU, make_path
from tests.data.test_reader import make_reader

SHAPE = StaticShape(frames=320, tokens=64, utterances=8, longest=192, most_tokens=64)
SAMPLES = [40_000, 300, 801, 16_079, 16_080, 5_000]


@pytest.fixture
def reader(tmp_path):
    (folder := tmp_path / "corpus/train/1/1").mkdir(parents=True)
    for number, count in enumerate(SAMPLES):
        noise = np.random.default_rng(number).normal(0.05, 0.1, count) * np.linspace(0.1, 1, count)
        soundfile.write(folder / f"{number}.flac", noise, 16_000)
    return make_reader(tmp_path / "corpus")


@pytest.mark.parametrize(
    ("speeds", "features", "masks"),
    [
        ([1.0], {}, None),
        ([0.9, 1.0, 1.1], {}, {"probability": 0.8, "time_warp": 20}),
        ([0.5, 2.0, 0.937], {"normalize": "utterance"}, {"time_masks": 10, "time_mask_frames": 9}),
        ([1.15], {"sampling_rate": 8000, "num_bins": 23}, {"frequency_masks": 0, "time_masks": 0}),
        ([0.85], {"sampling_rate": 22_500}, {"time_warp": 0, "frequency_masks": 1}),
    ],
)
def test_it_makes_the_features_that_a_worker_would(reader, speeds, features, masks):
    apply = masks and SpecAugmentConfig(**{"probability": 1, "time_warp": 5} | masks).apply
    extractor = build_extractor(FeatureConfig(**features))
    reader = replace(reader, extractor=extractor, augmentation=Augmentation(speeds, features=apply))
    assert explain_unsupported(reader.manifest, extractor, reader.augmentation) is None
    path = make_path(nn.Module(), SHAPE, reader)
    for epoch in range(3):
        rows = range(len(reader.manifest))
        items = [
            item_at(reader.manifest, n, speeds[(n + epoch) % len(speeds)], epoch) for n in rows
        ]
        expected = load(reader, items, int).examples
        samples = load(replace(reader, defers_features=True), items, int).examples
        places = [5, 0, 1, 2, 3] if epoch else [4, 1]
        with path.running(samples.select(places), 1) as actual:
            actual = actual.batch(CPU, 1)
            expected = expected.select(places).batch(CPU, 1)
        assert actual.feature_lengths.equal(expected.feature_lengths)
        gap = (actual.features - expected.features).abs()
        assert gap.mean() < 2e-4 and gap.max() < 0.1


def test_what_it_cannot_do_stays_in_the_workers(reader, tmp_path):
    noise = NoiseMixer(tmp_path / "corpus", probability=1, snr_db=(10, 20))

    class Own(SpecAugmentConfig):
        def apply(self, features):
            return -features

    def reason(extractor=reader.extractor, **augmentation):
        return explain_unsupported(reader.manifest, extractor, Augmentation(**augmentation))

    assert "noise" in reason(waveform=noise)
    assert "of its own" in reason(features=Own().apply) and "of its own" in reason(features=abs)
    assert "log-mel" in reason(build_extractor(FeatureConfig(kind="waveform")))


def test_a_share_with_stored_features_among_its_audio_is_made_by_the_worker(
    reader, tmp_path, monkeypatch
):
    cut = Recording.from_file(reader.manifest.audio_path(0)).to_cut()
    cut.supervisions = [SupervisionSegment("0", cut.recording_id, 0, cut.duration, text="DO")]
    with NumpyFilesWriter(tmp_path / "stored") as writer:
        stored = cut.compute_and_store_features(Fbank(), writer)
        entry_of = reader.manifest.entry
    bare = stored.drop_recording()
    monkeypatch.setattr(
        reader.manifest, "entry", lambda row: entry_of(row) if row else bare.to_dict()
    )
    assert "stored features" in explain_unsupported(
        reader.manifest, reader.extractor, Augmentation()
    )
    items = [item_at(reader.manifest, row) for row in (3, 0)]
    actual, expected = (load(replace(reader, defers_features=x), items, int) for x in (True, False))
    assert actual.examples.deferred is None
    assert actual.examples.features.rows.equal(expected.examples.features.rows)
