import csv
import io
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.inference import Transcript, Word
from asr_core.inference.pseudo_labels import make_pseudo_labels
from asr_core.text import TextConfig
from tests.corpora.support import prepared, spans, table_of
from tests.inference.beeping import record
from tests.support import asr

SAID = {'a, "1".wav': "DO RE MI", 'test/a, "1".wav': "FA FA RE"}


@pytest.fixture
def recordings(tmp_path):
    (tmp_path / "audio/test").mkdir(parents=True)
    for name, text in SAID.items():
        record(tmp_path / "audio" / name, [text])
    return tmp_path / "audio"


def label(trained, recordings, *options):
    """The table, and the summary after it."""
    printed = asr("transcribe", trained.exp_dir, recordings, "--format=csv", *options)
    table, _, summary = printed.rpartition("Wrote ")
    return table, summary


def test_the_table_is_a_manifest_and_doubtful_rows_can_be_left_out(tmp_path, trained, recordings):
    table, _ = label(trained, recordings)
    (tmp_path / "labels.csv").write_text(table)
    assert [span[3] for span in spans(prepared(tmp_path / "labels.csv"))] == list(SAID.values())
    rows = list(csv.DictReader(io.StringIO(table)))
    assert list(rows[0]) == ["path", "start", "end", "text", "confidence"]
    surest = max(rows, key=lambda row: float(row["confidence"]))
    table, summary = label(trained, recordings, f"--min-confidence={surest['confidence']}")
    assert list(csv.DictReader(io.StringIO(table))) == [surest] and "Left out: 1" in summary


def test_a_folder_of_tables_is_a_manifest_and_follows_its_audio(tmp_path, trained, recordings):
    def listed():
        listing = read_corpus([tmp_path / "labels"], TextConfig(), ReadOptions(), split="train")
        return [(each.audio, each.text) for each in listing]

    label(trained, recordings, "-o", tmp_path / "labels", "--min-confidence=1")
    (tmp_path / "labels/test.csv").write_text("path,text\nmine.wav,DO\n")
    assert listed() == []
    for folder in (recordings, tmp_path / "moved"):
        recordings.rename(folder)
        label(trained, folder, "-o", tmp_path / "labels")
        assert listed() == [(folder / name, text) for name, text in SAID.items()]
    reference = table_of(tmp_path, *({"path": folder / name, "text": "DO RE MI"} for name in SAID))
    assert json.loads(asr("score", "--json", reference, tmp_path / "labels"))["wer"] == 50


def test_a_table_is_scored_whatever_segments_the_reference_has(tmp_path):
    rows = "path,start,end,text,confidence\na.wav,30,31,MI,1\na.wav,0.5,9,DO RE,1\n"
    (tmp_path / "labels.csv").write_text(rows)
    (tmp_path / "corrected.csv").write_text(rows.replace("MI", "MI FA"))
    (tmp_path / "ref.txt").write_text("a DO RE MI FA\n")
    (tmp_path / "recut.csv").write_text("path,start,end,text\na.wav,0,5,DO\na.wav,5,40,RE MI FA\n")
    for reference in ("ref.txt", "corrected.csv", "recut.csv"):
        assert "WER 25.00 %" in asr("score", tmp_path / reference, tmp_path / "labels.csv")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.wav", "--min-confidence=0.5"], "Add --format csv"),
        (["a.wav", "--format=csv", "--min-confidence=90"], "from 0 to 1"),
        (["-", "--format=csv"], "Save the audio as a file"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(arguments, words):
    assert words in asr("transcribe", "no-model", *arguments, expect=2)


@given(st.lists(st.tuples(st.sampled_from([0, 0, 1, 3, 25]), st.integers(1, 20)), max_size=150))
def test_segments_hold_each_word_whole_and_once_and_fit_training(gaps_and_lengths):
    words = []
    time = 0
    for number, (gap, length) in enumerate(gaps_and_lengths):
        words.append(Word(str(number), (time + gap) / 10, (time + gap + length) / 10, 0.5))
        time += gap + length
    labels = make_pseudo_labels(Transcript(words, time / 10))
    assert " ".join(each.text for each in labels).split() == [word.text for word in words]
    assert all(before.end <= after.start for before, after in pairwise(labels))
    for each in labels:
        inside = [x.text for x in words if each.start <= x.start and x.end <= each.end]
        assert inside == each.text.split() and each.end - each.start <= 20.001
        assert each.confidence == 0.5
