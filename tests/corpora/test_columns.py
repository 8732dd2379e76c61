"""The way of speakers, languages and other columns from a manifest into the batch."""

import json

import pytest
import torch
from lhotse import CutSet, Recording, SupervisionSegment

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import Augmentation, DataConfig, Utterance, prepare_set
from asr_core.data.load.loading import load
from asr_core.data.load.plan import item_at
from asr_core.data.load.reader import Reader
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.tokenizer import TextConfig
from tests.speech import audio_of


@pytest.fixture
def config(tmp_path):
    return DataConfig(prepared_dir=str(tmp_path / "prepared"))


def batch_of(manifest):
    reader = Reader(manifest, build_extractor(FeatureConfig()), None, Augmentation(), 0, 0)
    items = [item_at(manifest, row, speed=0.5) for row in range(len(manifest))]
    return load(reader, items, lambda: None).examples.batch(torch.device("cpu"), 1)


def listed(path):
    return read_corpus([path], TextConfig(), ReadOptions())


@pytest.mark.parametrize("kind", ["table", "nemo", "lhotse"])
def test_each_format_brings_them_to_the_batch(tmp_path, corpus, config, kind):
    audio = audio_of(corpus, "1-1-0000")
    path = tmp_path / "list.jsonl"
    columns = {"Age group": "=1+1", "box": {"width": 3}}  # lhotse would take this for an image
    if kind == "table":
        path = tmp_path / "list.csv"
        columns = {"Age group": "=1+1", "empty": ""}
        path.write_text(
            f"client_id,path,sentence,Locale,Age group,empty,\nann,{audio},do,cy,=1+1\n"
        )
    elif kind == "nemo":
        line = {"audio_filepath": str(audio), "text": "do", "duration": 1, "speaker": "ann"}
        path.write_text(json.dumps(line | {"lang": "cy"} | columns))
    else:
        cut = Recording.from_file(audio).to_cut()
        said = {"text": "do", "speaker": "ann", "language": "cy", "custom": columns}
        cut.supervisions = [SupervisionSegment("a", cut.recording_id, 0, 1, **said)]
        CutSet([cut]).to_file(path)
    batch = batch_of(prepare_set(config, "dev", listed(path)))
    assert (batch.speakers, batch.languages, batch.texts) == (["ann"], ["cy"], ["DO"])
    assert batch.columns == [columns] and batch.durations.tolist() == [2.0]
    assert batch.tokens.shape == (1, 0)


def test_a_changed_column_prepares_anew_and_an_odd_one_is_refused(corpus, config):
    def prepared(value):
        utterance = Utterance("a", audio_of(corpus, "1-1-0000"), "", columns={"x": value})
        return batch_of(prepare_set(config, "dev", [utterance])).columns

    assert [prepared(1), prepared([2])] == [[{"x": 1}], [{"x": [2]}]]
    with pytest.raises(Refused, match="columns of a"):
        prepared({3})
