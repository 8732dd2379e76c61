"""Manifests of Kaldi, NeMo, WeNet, SpeechBrain, fairseq and Common Voice, and people's tables."""

import io
import json
import tarfile

import kaldi_native_io
import numpy as np
import pytest
import soundfile

from asr_core.errors import Refused
from tests.audio.encoding import encode
from tests.corpora.support import prepared, samples_of, spans, table_of

RATE = 16_000
LEFT, RIGHT = np.random.default_rng(0).integers(-3000, 3000, (2, 40_000)).astype("f") / 32768
CLIPS = {"stop": LEFT[:12_800], "go": RIGHT[:12_800]}
BOTH = [("stop", 0, 0.8, "STOP"), ("go", 0, 0.8, "GO")]
THREE = [("u1", 0, 0.8, "STOP"), ("u2", 0.8, 0.8, "GO"), ("u3", 1.6, 0.9, "YES")]


@pytest.fixture
def folder(tmp_path):
    for name, samples in (CLIPS | {"three": LEFT, "call": np.stack([LEFT, RIGHT], 1)}).items():
        soundfile.write(tmp_path / f"{name}.flac", samples, RATE)
    return tmp_path


def write(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


def assert_has_the_clips(manifest):
    assert spans(manifest) == BOTH
    for row, samples in enumerate(CLIPS.values()):
        assert np.array_equal(samples_of(manifest, row), samples)


def test_a_kaldi_archive_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with kaldi_native_io.WaveWriter("ark,scp:wav.ark,wav.scp") as writer:
        for name, samples in CLIPS.items():
            matrix = kaldi_native_io.FloatMatrix(samples[None] * 32768)
            writer.write(name, kaldi_native_io.WaveData(RATE, matrix))
    monkeypatch.chdir("/")
    assert_has_the_clips(prepared(write(tmp_path / "text", "stop STOP", "go GO")))
    write(tmp_path / "segments", "stop go 0.5 -1", "go stop 0 0.25")
    assert np.array_equal(samples_of(prepared(tmp_path / "text")), CLIPS["go"][8000:])
    (tmp_path / "wav.scp").write_text((tmp_path / "wav.scp").read_text().replace(":5\n", ":6\n"))
    assert "no audio at byte 6" in prepared(tmp_path / "text").unreadable["go"]["reason"]


def test_espnets_archive_of_flac_files(folder):
    archive = b""
    lines = []
    for name in CLIPS:
        content = (folder / f"{name}.flac").read_bytes()
        archive = archive + f"{name} ".encode()
        lines.append(f"{name} flac.ark:{len(archive)}")
        archive += b"AUDIO\x02" + len(content).to_bytes(2, "little") + content
    (folder / "flac.ark").write_bytes(archive)
    write(folder / "text", "stop STOP", "go GO")
    assert_has_the_clips(prepared(write(folder / "wav.scp", *lines)))


@pytest.mark.parametrize("end", ["-1", "-1.000", "-1.000000e+00"])
def test_a_kaldi_segment_that_ends_at_minus_one_goes_to_the_end(folder, end):
    write(folder / "segments", "three-1 three 0.000 0.800", f"three-2 three 0.800 {end}")
    write(folder / "text", "three-1 STOP", "three-2 GO YES")
    manifest = prepared(write(folder / "wav.scp", "three three.flac"))
    assert spans(manifest) == [("three-1", 0, 0.8, "STOP"), ("three-2", 0.8, 1.7, "GO YES")]


def kaldi_sides(folder):
    write(folder / "text", "l L", "r R", "m M")
    write(folder / "reco2file_and_channel", "l call A", "r call B", "m three B")
    return write(folder / "wav.scp", "l call.flac", "r call.flac", "m three.flac")


def table_sides(left, right):
    rows = ("call", left, "L"), ("call", right, "R"), ("three", right, "M")
    return lambda folder: table_of(
        folder, *({"path": f"{name}.flac", "Channel": x, "text": text} for name, x, text in rows)
    )


def nemo_sides(key, left, right, third="three.flac"):
    rows = ("call.flac", left), ("call.flac", right), (third, left)
    lines = [{"audio_filepath": path, key: x, "text": "A"} for path, x in rows]
    return lambda folder: write(folder / "m.json", *lines)


@pytest.mark.parametrize(
    "make",
    [
        kaldi_sides,
        table_sides(0, 1),
        table_sides(1, 2),
        table_sides("A", "b"),
        table_sides("left", "Right"),
        nemo_sides("channel", 0, 1),
        nemo_sides("channel_selector", 0, [1], ["three.flac", "call.flac"]),
    ],
)
def test_a_channel_is_obeyed_in_every_format_that_names_one(folder, make):
    manifest = prepared(make(folder))
    assert len(manifest) == 3
    for row, expected in enumerate([LEFT, RIGHT, LEFT]):
        assert np.array_equal(samples_of(manifest, row), expected)


def test_a_column_of_stations_is_no_channel_and_stays_a_column(folder):
    manifest = prepared(table_of(folder, {"path": "call.flac", "channel": "BBC 4", "text": "A"}))
    assert np.allclose(samples_of(manifest), (LEFT + RIGHT) / 2)
    assert manifest.about(0).columns == {"channel": "BBC 4"}


def tarred(folder):
    for shard, name in enumerate(CLIPS):
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as archive:
            archive.add(folder / f"{name}.flac", f"{name}.flac")
        (folder / f"{name}.flac").unlink()
    return [
        {"audio_filepath": f"{name}.flac", "duration": 0.8, "text": name, "shard_id": shard}
        for shard, name in enumerate(CLIPS)
    ]


def test_tarred_nemo_is_read_in_place(folder):
    lines = tarred(folder)
    assert_has_the_clips(prepared(write(folder / "tarred_audio_manifest.json", *lines)))
    assert_has_the_clips(prepared(folder))
    unnumbered = ({key: x for key, x in line.items() if key != "shard_id"} for line in lines)
    assert_has_the_clips(prepared(write(folder / "older.json", *unnumbered)))
    more = lines[1] | {"audio_filepath": "go-sub1.flac", "offset": 0.5, "duration": 0.3}
    absent = lines[1] | {"audio_filepath": "no.flac"}
    skipped = lines[0] | {"_skipme": "noisy"}
    shard = prepared(write(folder / "sharded_manifests/manifest_1.json", more, absent, skipped))
    assert np.array_equal(samples_of(shard), CLIPS["go"][8000:]) and len(shard) == 1
    assert "audio_1.tar: it has no member no.flac" in shard.unreadable["no"]["reason"]


def test_a_member_of_an_archive_may_need_ffmpeg(folder):
    content = encode(CLIPS["go"], RATE, "ipod", "alac")
    member = tarfile.TarInfo("go.m4a")
    member.size = len(content)
    with tarfile.open(folder / "audio_0.tar", "w") as archive:
        archive.addfile(member, io.BytesIO(content))
    line = {"audio_filepath": "go.m4a", "text": "GO", "shard_id": 0}
    assert np.array_equal(samples_of(prepared(write(folder / "m.json", line))), CLIPS["go"])


@pytest.mark.parametrize("options", [{}, {"audio_column": "wav", "text_column": "txt"}])
def test_wenets_segments(folder, options):
    lines = (
        {"key": name, "wav": "three.flac", "txt": text, "start": start, "end": start + seconds}
        for name, start, seconds, text in THREE
    )
    assert spans(prepared(write(folder / "data.list", *lines), **options)) == THREE
    with pytest.raises(Refused, match=r"data\.list:1 has an end, and no start"):
        prepared(write(folder / "data.list", {"wav": "three.flac", "txt": "A", "end": 1}))


@pytest.mark.parametrize("unit", [16_000, 1000])
def test_speechbrains_times_count_samples_as_their_duration_shows(folder, unit):
    records = {
        name: {"duration": seconds, "wav": "three.flac", "wrd": text}
        | {"start": round(start * unit), "stop": round((start + seconds) * unit)}
        for name, start, seconds, text in THREE
    }
    assert spans(prepared(table_of(folder, *({"ID": k} | x for k, x in records.items())))) == THREE
    whole = json.dumps(records, indent=2).replace("three", "{data_root}/three")
    assert spans(prepared(write(folder / "train.json", whole))) == THREE


def test_a_duration_in_hours_does_not_change_the_times(folder):
    row = {"path": "three.flac", "start": 0, "end": 2, "duration": 0.0006, "text": "A"}
    assert spans(prepared(table_of(folder, row))) == [("three", 0, 2, "A")]


def test_fairseqs_letters_stand_in_for_its_words(folder):
    write(folder / "train.ltr", "E N T E R | E I G H T |", "S T O P |")
    manifest = prepared(write(folder / "train.tsv", ".", "three.flac\t40000", "stop.flac\t12800"))
    assert spans(manifest) == [("three", 0, 2.5, "ENTER EIGHT"), BOTH[0]]


def test_common_voices_paths_may_lack_their_suffix(tmp_path):
    (tmp_path / "clips").mkdir()
    for name, samples in CLIPS.items():
        (tmp_path / f"clips/{name}.mp3").write_bytes(encode(samples, RATE, "mp3", "libmp3lame"))
    rows = "client_id\tpath\tsentence", "s1\tstop\tStop", "s2\tgo\tGo"
    assert spans(prepared(write(tmp_path / "train.tsv", *rows))) == BOTH


@pytest.mark.parametrize(
    ("header", "rows", "total"),
    [
        ("path,start,end,text", "{},0,0.8,{}", "Total,,1.6,"),
        ("path,duration,text", "{},0.8,{}", "Total,1.6"),
        ("path,duration,text", "{},0.8,{}", "Summe,1.6,2"),
        ("path,duration,text", "{},0.8,{}", ",1.6,"),
    ],
)
def test_a_tables_total_is_left_out_and_named(folder, header, rows, total):
    lines = (rows.format(f"{name}.flac", name) for name in CLIPS)
    manifest = prepared(write(folder / "list.csv", header, *lines, total))
    assert spans(manifest) == BOTH and not manifest.unreadable
    ((_, reason),) = manifest.left_out()
    assert "list.csv:4 " in reason


def test_the_summary_counts_all_that_is_left_out_by_its_cause(folder, caplog):
    (folder / "text.wav").write_text("not audio")
    soundfile.write(folder / "nan.wav", np.full(800, np.nan), RATE, "FLOAT")
    flac = (folder / "three.flac").read_bytes()
    (folder / "hole.flac").write_bytes(flac[:20_000] + bytes(300) + flac[20_300:])
    lines = [{"audio_filepath": f"gone{n}.wav"} for n in range(150)]
    lines += [{"audio_filepath": x} for x in ("text.wav", "nan.wav", "hole.flac", *["go.flac"] * 2)]
    lines += [{"audio_filepath": "stop.flac", "offset": 9}]
    lines += [{"audio_filepath": "call.flac", "channel_selector": 2}]
    manifest = prepared(write(folder / "m.json", *(line | {"text": "A"} for line in lines)))
    assert len(manifest) == 1 and len(list(manifest.left_out())) == 156
    assert (
        "by cause: missing audio: 150; damaged audio: 2; unreadable audio: 1; repeated id: 1; "
        "segment outside its audio: 1; no such channel: 1"
    ) in caplog.text
