"""Tables and JSON share their names for columns, and no recording is lost to its id."""

import json
import os

import numpy as np
import pytest
import soundfile

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.corpora.utterance import LeftOut
from asr_core.errors import Refused
from asr_core.text import TextConfig
from tests.corpora.support import prepared, spans, table_of


@pytest.fixture
def folder(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 48_000)
    for name, seconds in {"talk.wav": 3, "a.wav": 1, "a.flac": 1, "b.wav": 2}.items():
        soundfile.write(tmp_path / name, noise[: 16_000 * seconds], 16_000)
    return tmp_path


def lines_of(folder, *rows):
    (folder / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "list.jsonl"


def kaldi_of(folder, **files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name.replace("wav_scp", "wav.scp")).write_text(content)
    return folder


def read(*paths, **options):
    return list(read_corpus(paths, TextConfig(), ReadOptions(**options)))


def summarize(utterances):
    return [(x.id, x.audio.name, x.text) for x in utterances if not isinstance(x, LeftOut)]


in_both_forms = pytest.mark.parametrize("manifest", [table_of, lines_of])
# In JSON, NeMo's key for the audio brings NeMo's rules for the times. In a table it does not.
in_all_dialects = pytest.mark.parametrize(
    ("manifest", "audio"), [(table_of, "audio"), (lines_of, "audio"), (lines_of, "audio_filepath")]
)


@in_all_dialects
@pytest.mark.parametrize(
    "times",
    [
        {"start_time": 1, "end_time": 2.5},
        {"startTime": "0:00:01.0", "endTime": "0:00:02.5"},
        {"start_ms": 1000, "end_ms": 2500},
        {"start (s)": 1, "End (s)": 2.5},
        {"Begin Time - msec": 1000, "Duration - msec": 1500},
        {"onset": 1, "offset": 2.5},
        {"offset": 1, "end": 2.5},
        {"segment_start": 1, "segment_end": 2.5, "duration": 1.5},
        {"start": 1, "end": 2.5, "start_frame": 25},
    ],
)
def test_tables_and_json_name_their_times_alike(folder, manifest, audio, times):
    row = {audio: "talk.wav", "text": "go", "utt_id": "u", "spk_id": "s", "locale": "fr"}
    (found,) = read(manifest(folder, row | times))
    assert (found.id, found.start, found.duration, found.text) == ("u", 1, 1.5, "GO")
    assert (found.speaker, found.language) == ("s", "fr")


@in_both_forms
@pytest.mark.parametrize(
    "times",
    [
        {"start_frame": 25, "end_frame": 50},
        {"from": 1.0, "to": 2.0},
        {"timestamp": [1.0, 2.0]},
        {"start": 1, "end (min)": 0.04},
    ],
)
def test_a_time_that_is_not_understood_is_refused(folder, manifest, times):
    with pytest.raises(Refused, match="looks like a time"):
        read(manifest(folder, {"audio": "talk.wav", "text": "go"} | times))


@pytest.mark.parametrize(("start", "end"), [("1,000", "2,500"), ("1.000", "2.500")])
def test_milliseconds_that_may_have_their_thousands_set_off_are_refused(folder, start, end):
    table = table_of(folder, {"path": "talk.wav", "text": "go", "start_ms": start, "end_ms": end})
    with pytest.raises(Refused, match=r"list\.csv:2: the start .* is ambiguous.*Write 1000 or"):
        read(table)


@in_both_forms
def test_other_columns_are_not_taken_for_times(folder, manifest):
    notes = {"end_user": "Ann", "timestamp": 1_700_000_000, "start_date": "2024-01-02", "stops": 2}
    row = {"audio": "talk.wav", "text": "go", "note_start_frame": 25} | notes
    assert spans(prepared(manifest(folder, row))) == [("talk", 0, 3, "GO")]


@in_all_dialects
@pytest.mark.parametrize("start", [0.25, 60])
def test_a_clip_is_whole_if_its_times_say_where_it_was_cut_from(folder, manifest, audio, start):
    row = {audio: "b.wav", "text": "go", "begin_time": start, "end_time": start + 2, "duration": 2}
    assert spans(prepared(manifest(folder, row))) == [("b", 0, 2, "GO")]


@in_both_forms
def test_recordings_that_share_an_id_are_kept_and_repeats_are_not(folder, manifest):
    names = ["a.wav", "b.wav", "a.flac", "b.wav", "./a.wav"]
    found = read(manifest(folder, *({"id": 7, "audio": x, "text": "go"} for x in names)))
    assert [x.audio.name for x in found[:3]] == names[:3]
    assert [x.id for x in found[:2]] == ["7", "7-b"] and len({x.id for x in found}) == 3
    assert [x.cause for x in found[3:]] == ["repeated id"] * 2


def test_segments_that_share_their_recordings_id_are_kept(folder):
    rows = [
        {"id": "talk", "path": "talk.wav", "text": "go", "start": n, "end": n + 1} for n in (0, 1)
    ]
    found = spans(prepared(table_of(folder, *rows)))
    assert found == [("talk", 0, 1, "GO"), ("talk-00001000", 1, 1, "GO")]


def test_files_that_differ_in_their_suffix_alone_are_kept(folder):
    rows = [{"path": name, "text": "go"} for name in ("a.wav", "a.flac", "a.ogg", "a.mp3") * 2]
    rows += [{"path": f"a.{number}", "text": "go"} for number in range(20)]
    assert len({name for name, _, _ in summarize(read(table_of(folder, *rows)))}) == 24


def test_half_a_character_is_refused_with_its_line(folder):
    with pytest.raises(Refused, match=r"list\.jsonl:1.*ud83d"):
        read(lines_of(folder, {"audio": "a.wav", "text": "go \ud83d"}))


def test_json_that_is_keyed_by_ids_may_repeat_one(folder):
    path = folder / "list.json"
    path.write_text('{"7": {"wav": "a.wav", "wrd": "go"}, "7": {"wav": "b.wav", "wrd": "no"}}')
    assert summarize(read(path)) == [("7", "a.wav", "GO"), ("7-b", "b.wav", "NO")]


def test_kaldi_directories_may_use_the_same_ids(folder):
    first = kaldi_of(folder / "1", wav_scp="u cat a.wav |\n", text="u go\n")
    second = kaldi_of(folder / "2", wav_scp="u cat b.wav |\n", text="u no\n")
    found = read(first, second, first, allow_commands=True)
    assert [(x.id, x.command) for x in found[:2]] == [("u", "cat a.wav"), ("u-2", "cat b.wav")]
    assert found[2].cause == "repeated id"


def test_kaldi_files_that_were_joined_pair_their_lines_in_order(folder):
    scp = "u a.wav\nv talk.wav\nu b.wav\n"
    joined = kaldi_of(folder / "joined", wav_scp=scp, text="u go\nv so\nu no\n")
    assert summarize(read(joined))[::2] == [("u", "a.wav", "GO"), ("u-b", "b.wav", "NO")]
    with pytest.raises(Refused, match="give the id u to different audio"):
        read(kaldi_of(folder / "sorted", wav_scp=scp, text="u no\nu go\nv so\n"))


def test_lhotse_cuts_may_share_an_id(folder):
    def cut(name, start):
        source = {"type": "file", "channels": [0], "source": name}
        said = {"id": "7", "recording_id": "7", "start": 0, "duration": 1, "text": "go"}
        span = {"id": "7", "type": "MonoCut", "start": start, "duration": 1, "channel": 0}
        return span | {"supervisions": [said], "recording": {"id": "7", "sources": [source]}}

    path = lines_of(folder, cut("a.wav", 0), cut("b.wav", 0), cut("b.wav", 1), cut("b.wav", 1))
    assert [x.id for x in read(path)] == ["7", "7-b", "7-b-00001000"]


def test_a_listings_key_follows_kaldis_channels_whatever_the_files_time(folder):
    kaldi = kaldi_of(folder / "k", wav_scp="u a.wav\n", text="u go\n")
    keys = set()
    for side in "AB":
        (kaldi / "reco2file_and_channel").write_text(f"u a {side}\n")
        os.utime(kaldi / "reco2file_and_channel", (0, 0))
        keys.add(read_corpus([kaldi], TextConfig(), ReadOptions()).key)
    assert len(keys) == 2
