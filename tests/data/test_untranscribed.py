import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, Recording, RecordingSet

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.data import DataConfig, prepare_untranscribed
from asr_core.data.load.plan import item_at
from asr_core.data.load.reader import Reader
from asr_core.data.prepare.untranscribed import split_span
from asr_core.errors import Refused
from asr_core.features.augment import Augmentation
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.tokenizer import TextConfig

RATE = 4000
MANIFESTS = {
    "bare.csv": "path\nsub/a.wav\nb, c.WAV\n".replace("b, c.WAV", '"b, c.WAV"'),
    "saved.csv": "\ufeffAudio\r\n\r\nPath;Speaker;\r\nsub/a.wav;x;\r\nb, c.WAV;y;\r\n;;\r\n",
    "joined.csv": "All my .wav files\npath\nsub/a.wav\npath\nb, c.WAV\n",
    "partly.csv": 'path,text\nsub/a.wav,hello\n"b, c.WAV"\n',
    "fairseq.tsv": ".\nsub/a.wav\t4000\nb, c.WAV\t4000\n",
    "nemo.json": "".join(
        json.dumps({"audio_filepath": x}) + "\n" for x in ("sub/a.wav", "b, c.WAV")
    ),
    "kaldi/wav.scp": "a ../sub/a.wav\nb ../b, c.WAV\n",
}


def ramp(path, seconds):
    """Each sample tells its place."""
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.arange(int(seconds * RATE)) / 2**22, RATE, "FLOAT", format="WAV")
    return path


@pytest.mark.parametrize("name", [*MANIFESTS, ".", "recordings.jsonl", "cuts.jsonl.gz"])
def test_every_format_does_without_transcripts(tmp_path, name):
    files = [ramp(tmp_path / x, 1) for x in ("sub/a.wav", "b, c.WAV")]
    (tmp_path / "sub/._a.wav").write_bytes(b"macOS")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    recordings = RecordingSet(map(Recording.from_file, files))
    if name in MANIFESTS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(MANIFESTS[name].encode())
    elif name != ".":
        (CutSet.from_manifests(recordings) if "cuts" in name else recordings).to_file(
            tmp_path / name
        )
    found = list(read_corpus([tmp_path / name], None, ReadOptions()))
    assert sorted((x.audio.resolve(), x.text) for x in found) == sorted((x, "") for x in files)
    if "cuts" not in name:  # whose lack of text is counted, and not refused
        with pytest.raises(Refused):
            list(read_corpus([tmp_path / name], TextConfig(), ReadOptions()))


def test_a_list_without_a_header_is_refused_and_a_folder_is_read_again_when_it_changes(tmp_path):
    (tmp_path / "list.txt").write_text("a.wav\nb.wav\n")
    with pytest.raises(Refused, match="no header with the column path"):
        list(read_corpus([tmp_path / "list.txt"], None, ReadOptions()))
    (tmp_path / "first.wav").touch()
    before = read_corpus([tmp_path], None, ReadOptions()).key
    ramp(tmp_path / "a.wav", 1)
    assert read_corpus([tmp_path], None, ReadOptions()).key != before


@given(st.floats(0, 1e4), st.floats(1, 500), st.floats(0.5, 300))
def test_pieces_cover_their_recording_and_each_holds_a_crop(start, crops, crop):
    spans = split_span(start, crops * crop, crop)
    assert abs(len(spans) - crops) <= 0.5 + 1e-9
    assert all(crop - 1e-6 <= seconds <= 1.75 * crop for _, seconds in spans)
    ends = [start, *(first + seconds for first, seconds in spans)]
    assert all(first <= end for (first, _), end in zip(spans, ends, strict=False))
    assert (spans[0][0], ends[-1]) == pytest.approx((start, start + crops * crop))


def test_one_long_recording_gives_a_dev_set_and_crops_that_move_with_the_epoch(tmp_path):
    ramp(tmp_path / "audio/long.wav", 700)
    ramp(tmp_path / "audio/short.wav", 3)
    (tmp_path / "audio/broken.wav").write_text("no audio")
    listing = read_corpus([tmp_path / "audio"], None, ReadOptions())
    config = DataConfig(prepared_dir=str(tmp_path / "prepared"), speeds=[1.0])
    data = prepare_untranscribed(config, train=listing, dev=None, crop_seconds=10)
    assert (len(data.train) + len(data.dev), data.tokenizer) == (71, None) and len(data.dev) >= 6
    assert [*data.train.unreadable, *data.dev.unreadable] == ["broken"]
    assert (data.train.hours + data.dev.hours) * 3600 == pytest.approx(703)
    extractor = build_extractor(FeatureConfig(RATE, kind="waveform", num_bins=10))
    reader = Reader(data.train, extractor, None, Augmentation(), seed=0, retry_seconds=0)
    row = next(n for n in range(2, 60) if "#" in data.train.id(n))
    number = int(data.train.id(row).partition("#")[2])

    def start(epoch):
        samples = reader.read(item_at(data.train, row, epoch=epoch), int).features[:, 0] * 2**22
        assert (samples == samples[0] + np.arange(10 * RATE)).all()
        return samples[0] / RATE - 10 * number

    starts = list(map(start, range(20)))
    assert len(set(starts)) == 20 and -2.5 <= min(starts) < -1 and 1 < max(starts) <= 2.5
    assert start(3) == starts[3] and start(None) == 0
