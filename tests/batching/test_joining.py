"""Joining an update's utterances into windows, and reading those."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from asr_core.batching.joining import Joiner
from asr_core.data import DataConfig, Utterance, prepare_set
from asr_core.data.load.plan import Item, Layout, Part, item_at
from asr_core.features.augment import Joining
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from tests.data.test_reader import make_reader


@pytest.fixture(scope="module")
def manifest(corpus, tmp_path_factory):
    """Its rows are English and Russian in turn."""
    paths = sorted(corpus.glob("train/*/*/*.flac"))
    rows = [Utterance(x.stem, x, "DO", language=("en", "ru")[n % 2]) for n, x in enumerate(paths)]
    return prepare_set(DataConfig(prepared_dir=str(tmp_path_factory.mktemp("set"))), "a", rows)


def test_each_utterance_is_trained_once_whole_and_within_the_limits(manifest):
    kinds = Counter()
    for seed in range(200):
        random = Random(seed)
        longest = random.choice([3, 12, 33])
        items = [
            Item(row, random.uniform(0.3, longest), random.randrange(120), epoch=0)
            for row in random.sample(range(len(manifest)), random.randint(1, len(manifest)))
        ]
        options = Joining(random.choice([0.5, 1.0]), 0.5, 0.1)
        joiner = Joiner(options, manifest, lambda item: item.characters, 30.0, 110, seed)
        joined = joiner.join(items)
        assert joined == joiner.join(items)
        assert sorted(each for item in joined for each in item.utterances) == sorted(items)
        for window in (item for item in joined if item.layout is not None):
            parts, cut_off, _ = window.layout
            kinds[min(2, len(parts)), cut_off is not None] += 1
            assert window.seconds <= 30 and sum(x.item.characters + 2 for x in parts) <= 110
            end = 0.0
            for part in filter(None, (*parts, cut_off)):
                assert end <= part.start < window.seconds and part.item.row % 2 == window.row % 2
                end = part.start + part.item.seconds
            assert (end > 30 == window.seconds) if cut_off else end <= window.seconds + 1e-9
    assert len(kinds) == 5 and min(kinds.values()) > 10


@pytest.mark.parametrize("batch", [4, 24])
def test_about_the_share_that_is_asked_for_is_joined(manifest, batch):
    items = [Item(2 * (n % 12), 9.5, 10, epoch=0, repeat=n) for n in range(batch)]
    for share in (0.0, 0.5):
        joined = 0
        for seed in range(200):
            joiner = Joiner(Joining(share, 0, 0), manifest, lambda item: 1, 30.0, 110, seed)
            joined += sum(len(x.utterances) for x in joiner.join(items) if x.layout is not None)
        assert 0.6 * share <= joined / 200 / batch <= share


def test_a_window_has_each_part_at_its_time_and_the_text_before_it(own_corpus):
    waveform = build_extractor(FeatureConfig(kind="waveform"))
    reader = replace(make_reader(own_corpus), extractor=waveform)
    items = [item_at(reader.manifest, row, epoch=0) for row in (4, 0, 2)]
    layout = Layout((Part(items[0], 0.25), Part(items[1], 2.0)), Part(items[2], 3.5), 2)
    window = reader.read(items[0]._replace(seconds=4.0, layout=layout), lambda: None)
    first, second, third = (reader.read(item, lambda: None) for item in items)
    expected = np.zeros((64_000, 1), np.float32)
    expected[4000:23_200] = first.features
    expected[32_000:48_000] = second.features
    expected[56_000:] = third.features[:8000]
    assert np.array_equal(window.features, expected)
    tokens = first.tokens
    assert window.timeline == (
        [(0.25, 1.45, tokens), (2.0, 3.0, tokens)],
        3.5,
        [(0.0, 1.1, tokens), (1.1, 2.25, tokens)],
    )
    noise = reader.read(items[0]._replace(seconds=2.0, layout=Layout()), lambda: None)
    assert noise.timeline == ([], None, []) and len(noise.features) == 32_000
