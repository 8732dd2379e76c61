import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.errors import Refused
from asr_core.text import TextConfig
from tests.corpora.support import prepared, samples_of, spans
from tests.support import FIXTURES, ROOT, Run, asr, assert_identical

CUSTOM = ROOT / "recipes" / "custom"


def tone(number, seconds=0.2):
    return np.round(3000 * np.sin(np.arange(16_000 * seconds) * (1 + number) / 20)) / 32768


def encoded(number, seconds=0.2):
    file = io.BytesIO()
    soundfile.write(file, tone(number, seconds), 16_000, format="FLAC")
    return file.getvalue()


def clip(number, **more):
    return {"audio": {"bytes": encoded(number), "path": f"{number}.flac"}, "text": "DO"} | more


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def ids(path, split=None):
    return [each.id for each in read_corpus([path], TextConfig(), ReadOptions(), split=split)]


def test_a_file_that_datasets_has_written_is_read(tmp_path):
    """The fixture is from `to_parquet` of datasets 5.2, and holds the first two `tone`s."""
    manifest = prepared(shutil.copy(FIXTURES / "datasets.parquet", tmp_path / "x.parquet"))
    assert spans(manifest) == [("0", 0, 0.2, "DO RE"), ("1", 0, 0.2, "MI")]
    assert np.array_equal(samples_of(manifest, 1), tone(1))
    # Its `language` is a class's number.
    assert manifest.about(1)[1:] == ("7", None, {"votes": 3})


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zstd", "row_group_size": 2}, {"write_statistics": False}],
    ids=str,
)
def test_rows_with_bytes_and_with_paths_give_their_own_audio(tmp_path, options):
    rows = [clip(number) for number in range(5)]
    for number in (1, 4):
        (tmp_path / f"{number}.flac").write_bytes(rows[number]["audio"].pop("bytes"))
    manifest = prepared(write(tmp_path / "x.parquet", rows, **options))
    assert [np.array_equal(samples_of(manifest, n), tone(n)) for n in range(5)] == [True] * 5


def test_rows_without_names_or_with_equal_ones_are_told_apart(tmp_path):
    rows = [{"audio": {"bytes": encoded(n), "path": "a.flac"}, "text": ""} for n in range(3)]
    assert ids(write(tmp_path / "equal.parquet", rows)) == ["a", "2-a", "3-a"]
    rows = [{"wav": encoded(n), "normalized_text": "", "file": "x"} for n in range(2)]
    assert ids(write(tmp_path / "bare.parquet", rows)) == ["bare-1", "bare-2"]


def test_times_count_only_if_they_lie_within_the_rows_audio(tmp_path):
    times = [(81.0, 81.3), (0.1, 0.3), (0.05, 0.1)]
    rows = [clip(n, begin_time=a, end_time=b, id=f"u{n}") for n, (a, b) in enumerate(times)]
    found = spans(prepared(write(tmp_path / "x.parquet", rows)))
    assert [span[1:3] for span in found] == [(0, 0.2), (0, 0.2), (0.05, 0.05)]


def test_what_is_damaged_is_left_out_by_its_row_and_the_rest_is_kept(tmp_path):
    rows = [clip(number) for number in range(8)]
    rows[1]["audio"]["bytes"] = encoded(1, 2)[:-2000]
    rows[2]["audio"] = None
    rows[3]["text"] = None
    options = {"row_group_size": 2, "write_page_checksum": True, "compression": "none"}
    path = write(tmp_path / "x.parquet", rows, **options)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(2).column(0).data_page_offset - 50] ^= 1
    path.write_bytes(content)
    manifest = prepared(path)
    assert [span[0] for span in spans(manifest)] == ["0", "6", "7"]
    assert np.array_equal(samples_of(manifest, 2), tone(7))
    for row, (_, reason) in zip(range(2, 7), manifest.left_out(), strict=True):
        assert reason.startswith(f"{path}, row {row}")
    assert len(manifest.unreadable) == 4


def test_unpacked_audio_follows_the_shard_and_is_made_again_if_it_is_lost(tmp_path):
    def unpacked():
        return list(tmp_path.glob("prepared/parquet/*/audio"))

    path = write(tmp_path / "x.parquet", [clip(0), clip(1)])
    prepared(path)
    for damage in (lambda x: x.write_bytes(x.read_bytes()[::-1]), lambda x: x.unlink()):
        damage(*unpacked())
        assert np.array_equal(samples_of(prepared(path), 1), tone(1))
    prepared(shutil.copy(path, tmp_path / "copy.parquet"))
    assert len(unpacked()) == 1
    write(path, [clip(0), clip(2) | {"audio": {"bytes": encoded(2), "path": "1.flac"}}])
    assert np.array_equal(samples_of(prepared(path), 1), tone(2))


def test_a_folder_or_a_pattern_gives_the_shards_of_one_split(tmp_path):
    names = ["train-00000", "train-00001", "validation-00000", "test-00000", "other-00000"]
    for number, name in enumerate(names):
        write(tmp_path / f"[set]/en/{name}-of-2.parquet", [clip(number)])
    root = tmp_path / "[set]"
    for path in (root, root / "en/*.parquet", root / "**/*.parquet"):
        assert [ids(path, x) for x in ("train", "dev", "test")] == [["0", "1"], ["2"], ["3"]]
    assert ids(root / "en/test-*", "train") == ["3"]
    with pytest.raises(Refused, match="splits for train and dev and test"):
        ids(root)
    with pytest.raises(Refused, match="matches no file"):
        ids(root / "de-*.parquet")
    write(root / "de/train-0.parquet", [clip(5)])
    with pytest.raises(Refused, match=r"several corpora.*de, en"):
        ids(root, "train")
    assert ids(root / "*/train-*", "train") == ["5", "0", "1"]
    write(root / "de/station.parquet", [clip(6)])
    with pytest.raises(Refused, match=r"station\.parquet of none"):
        ids(root / "de", "train")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"audio": {"array": [0.1], "sampling_rate": 8000}, "text": ""}, "decoded samples"),
        ({"audio": b"", "label": 3}, "data.text_column to one of: audio, label"),
        ({"audio": b"", "sentence": "", "transcript": ""}, "one of: sentence, transcript"),
        ({"audio": b"", "text": 3}, "holds int64"),
        ({"sound": "a.wav", "text": ""}, "data.audio_column to one of: sound, text"),
    ],
)
def test_columns_that_are_not_understood_are_refused(tmp_path, row, words):
    with pytest.raises(Refused, match=words):
        ids(write(tmp_path / "x.parquet", [row]))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-9], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_shard_that_is_not_whole_is_refused(tmp_path, damage, words):
    path = write(tmp_path / "x.parquet", [clip(0)])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Refused, match=words):
        ids(path)


def test_it_is_a_reference_for_scoring_and_audio_for_pretraining(tmp_path):
    path = write(tmp_path / "set/x.parquet", [clip(0, text="DO RE"), clip(1, text="MI FA")])
    (tmp_path / "hyp.txt").write_text("0 DO RE\n1 MI DO\n")
    for reference in (path, path.parent):
        assert '"wer": 25.0' in asr("score", "--json", reference, tmp_path / "hyp.txt")
    assert [each.text for each in read_corpus([path.parent], None, ReadOptions())] == ["", ""]


def test_shards_give_the_updates_of_their_files_also_when_resumed(tmp_path, corpus, unbroken):
    for part, name in (("train", "train"), ("dev", "validation")):
        (listing,) = corpus.glob(f"{part}/*/*/*.trans.txt")
        rows = []
        for line in listing.read_text().splitlines():
            path = listing.with_name(f"{line.split()[0]}.flac")
            cell = {"bytes": path.read_bytes(), "path": path.name}
            rows.append({"audio": cell, "text": line.partition(" ")[2]})
        for first in range(0, len(rows), 15):
            write(tmp_path / f"set/data/{name}-{first:05}.parquet", rows[first : first + 15])
    run = Run(tmp_path, tmp_path, data__train="set", data__dev="set", data__test="[]")
    run.here(recipe=CUSTOM, train__max_steps=3)
    shutil.rmtree(tmp_path / "data/prepared/custom/parquet")
    assert_identical(run.here(recipe=CUSTOM), unbroken)
