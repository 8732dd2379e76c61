"""Recordings as people have them: streamed, joined, never closed, cut short, or very long."""

import io
import os
import threading
import wave

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr_core import audio
from asr_core.audio import ffmpeg, indexing
from asr_core.audio.source import SourceFile
from asr_core.data import NoiseMixer
from asr_core.inference import Recognizer
from tests.audio.encoding import encode, lag_and_likeness, speech
from tests.corpora.support import prepared, samples_of, table_of
from tests.speech import audio_of
from tests.support import ENVIRONMENT
from tests.warm import run_warm

FIRST = speech(3.0)
SECOND = speech(1.4, seed=1)
KINDS = {
    "mp3": ("mp3", "libmp3lame"),
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "opus": ("opus", "libopus"),
    "webm": ("webm", "libopus"),
    "m4a": ("ipod", "aac"),
    "aac": ("adts", "aac"),
}


def as_ogg(samples):
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="OGG")
    return file.getvalue()


def as_kind(suffix, samples, rate=16_000, **options):
    return as_ogg(samples) if suffix == "ogg" else encode(samples, rate, *KINDS[suffix], **options)


def training_samples(folder, name, content, **columns):
    """Write the file, and return what training gets of it, at 16 kHz."""
    (folder / name).write_bytes(content)
    return samples_of(prepared(table_of(folder, {"path": name, "text": "A", **columns})))


def assert_alike(found, expected):
    """A shift by one sample would be 30 times as far off."""
    assert 30 * np.square(found - expected).sum() < np.square(np.diff(expected)).sum()


def untagged_mp3():
    """Return an MP3 whose first frames are the largest, so a guessed length is far too short."""
    bare = {"options": {"write_xing": "0", "id3v2_version": "0"}}
    parts = (FIRST[:8000], 160_000), (speech(7.35, seed=2), 16_000)
    return b"".join(as_kind("mp3", samples, b=rate, **bare) for samples, rate in parts)


def test_an_mp3_without_a_tag_is_as_long_as_it_decodes(tmp_path):
    content = untagged_mp3()
    assert len(training_samples(tmp_path, "talk.mp3", content)) / 16_000 == pytest.approx(
        8.0, abs=0.1
    )
    claimed = soundfile.info(tmp_path / "talk.mp3").duration
    assert claimed < 3
    # Also where a tool has copied that claim into the manifest.
    again = training_samples(tmp_path, "talk.mp3", content, start=0, duration=claimed)
    assert len(again) / 16_000 == pytest.approx(8.0, abs=0.1)


@pytest.mark.parametrize("suffix", [*KINDS, "ogg"])
def test_joined_files_are_read_to_their_end(tmp_path, suffix):
    content = as_kind(suffix, FIRST) + as_kind(suffix, SECOND)
    found = training_samples(tmp_path, f"joined.{suffix}", content)
    assert 4.4 <= len(found) / 16_000 <= 4.6
    lag, likeness = lag_and_likeness(found, SECOND)
    assert 3.0 <= lag / 16_000 <= 3.2 and likeness > 0.9
    late = training_samples(tmp_path, f"joined.{suffix}", content, start=2.5, end=4)
    assert np.allclose(late[100:-100], found[40_100:63_900], atol=2e-3)


@pytest.mark.parametrize("suffix", ["mp3", "wav"])
def test_joined_files_may_differ_in_rate_and_channels(tmp_path, suffix):
    other = np.tile(speech(1.4, 44_100, seed=1), (2, 1))
    found = training_samples(
        tmp_path, f"a.{suffix}", as_kind(suffix, FIRST) + as_kind(suffix, other, 44_100)
    )
    assert 4.35 <= len(found) / 16_000 <= 4.6 and lag_and_likeness(found, SECOND)[1] > 0.9


@pytest.mark.parametrize(
    ("name", "container", "codec", "options"),
    [
        ("memo.m4a", "ipod", "aac", {}),
        ("browser.webm", "webm", "libopus", {"seekable": False}),
        ("talk.mp4", "mp4", "aac", {"video": True}),
        ("piped.flac", "flac", "flac", {"seekable": False}),
        ("call.g722", "g722", "g722", {}),
        ("misnamed.wav", "ipod", "aac", {}),
    ],
)
def test_recordings_of_phones_browsers_and_videos_are_read(
    tmp_path, name, container, codec, options
):
    found = training_samples(tmp_path, name, encode(SECOND, 16_000, container, codec, **options))
    lag, likeness = lag_and_likeness(found, SECOND)
    assert len(found) / 16_000 == pytest.approx(1.4, abs=0.1) and abs(lag) < 30 and likeness > 0.9


def test_a_segment_is_found_in_a_codec_in_which_libsndfile_cannot_seek(tmp_path):
    soundfile.write(file := io.BytesIO(), speech(3.0, 8000), 8000, "GSM610", format="WAV")
    found = training_samples(tmp_path, "call.wav", file.getvalue(), start=1.5, end=2.5)
    lag, likeness = lag_and_likeness(found, FIRST[24_000:40_000])
    assert len(found) == 16_000 and abs(lag) < 3 and likeness > 0.9


def test_the_pauses_of_an_amr_file_keep_their_length(tmp_path):
    # Each of these frames lasts 20 ms.
    voice = b"\x04" + b"\x55" * 12
    comfort_noise = b"\x44" + bytes(5)
    no_data = b"\x7c"
    found = training_samples(
        tmp_path, "call.amr", b"#!AMR\n" + voice * 25 + comfort_noise + no_data * 49 + voice * 25
    )
    assert len(found) == 32_000 and found[24_100:].any() and not found[8100:23_900].any()


@pytest.mark.parametrize("written_samples", [0, 4000])
def test_a_wav_file_that_was_never_closed_is_read_to_its_end(tmp_path, written_samples):
    samples = (SECOND[:12_800] * 32768).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as recorder:
        recorder.setparams((1, 2, 16_000, 0, "NONE", ""))
        recorder.writeframes(samples[:written_samples].tobytes())
    found = training_samples(
        tmp_path, "take.wav", file.getvalue() + samples[written_samples:].tobytes()
    )
    assert np.array_equal(found, samples / 32768)


@pytest.mark.parametrize("rest", [b"ID3\x03" + b"\x7f" * 5000, bytes(5000)])
def test_a_tag_or_padding_after_a_wav_file_is_no_audio(tmp_path, rest):
    assert len(training_samples(tmp_path, "a.wav", as_kind("wav", SECOND) + rest)) == len(SECOND)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "webm"])
def test_half_a_file_serves_the_segments_that_it_has_and_is_counted(tmp_path, suffix, caplog):
    content = as_kind(suffix, FIRST)
    (tmp_path / f"a.{suffix}").write_bytes(content[: len(content) // 2])
    row = {"path": f"a.{suffix}", "text": "A", "start": "", "end": ""}
    rows = row | {"id": "whole"}, row | {"id": "early", "start": 0.2, "end": 1.0}
    manifest = prepared(table_of(tmp_path, *rows))
    assert lag_and_likeness(samples_of(manifest), FIRST[3200:16_000])[0] == 0
    assert "cut short" in manifest.unreadable["whole"]["reason"]
    assert "by cause: damaged audio: 1" in caplog.text


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "opus", "mp3"])
def test_what_libsndfile_reads_rightly_has_its_very_samples(tmp_path, suffix):
    stereo = np.stack([FIRST, 0.5 * FIRST]) if suffix != "ogg" else FIRST
    content = as_kind(suffix, stereo)
    found = training_samples(tmp_path, f"a.{suffix}", content)
    with soundfile.SoundFile(tmp_path / f"a.{suffix}") as file:
        expected = file.read(dtype="float32", always_2d=True)
    assert np.array_equal(found, expected.mean(axis=1))
    part = training_samples(tmp_path, f"a.{suffix}", content, start=2, end=2.5)
    assert np.allclose(part, found[32_000:40_000], atol=1e-3 if suffix == "opus" else 1e-5)


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "webm", "aac"])
def test_a_segment_costs_its_own_length_and_starts_at_its_sample(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(indexing, "LONG_SECONDS", 5)
    name = f"long.{suffix}"
    rate = 48_000 if suffix == "webm" else 16_000
    options = {"seekable": suffix != "webm"} | ({"aac_pns": 0} if "aac" in KINDS[suffix] else {})
    (tmp_path / name).write_bytes(as_kind(suffix, speech(20, rate), rate, b=24_000, **options))
    with av.open(str(tmp_path / name)) as file:
        whole = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    decoded = []
    decode = ffmpeg.Decoder.decode
    monkeypatch.setattr(ffmpeg.Decoder, "decode", lambda *x: decoded.append(1) or decode(*x))
    starts = np.random.default_rng(0).uniform(0, 19, 200).round(3)
    rows = ({"path": name, "text": "A", "start": start, "duration": 1} for start in starts)
    manifest = prepared(table_of(tmp_path, *rows))
    once = len(decoded)  # by all threads together
    for row in range(0, len(manifest), 8):
        cut = manifest.cut(row)
        decoded.clear()
        first = round(cut.start * rate)
        assert_alike(cut.load_audio()[0], whole[first : first + rate])
        assert 1 / 25 < len(decoded) / once < 2.1 / 20
    longer = cut.extend_by(duration=0.5, direction="left").load_audio()[0]
    assert_alike(longer, whole[first - rate // 2 : first + rate])


@pytest.mark.parametrize(
    ("container", "codec", "seekable"),
    [
        ("mp3", "libmp3lame", False),
        ("adts", "aac", False),
        ("webm", "libopus", False),
        ("matroska", "mp2", True),
        ("mpegts", "mp2", False),
        ("flv", "aac", False),
    ],
)
def test_a_late_segment_reads_no_more_of_the_file_than_an_early_one(
    tmp_path, monkeypatch, container, codec, seekable
):
    content = encode(np.tile(FIRST, 40), 16_000, container, codec, seekable=seekable)
    (tmp_path / "long").write_bytes(content)
    source = audio.Source(tmp_path / "long")
    header = audio.scan(source)
    counted = []
    at = SourceFile.read_at
    monkeypatch.setattr(SourceFile, "read_at", lambda *x: counted.append(len(got := at(*x))) or got)

    def cost(second):
        counted.clear()
        first = second * header.rate
        route = header.find_route(first, header.rate)
        assert audio.read(source, route, *header[1:3], first, header.rate).shape[1] == header.rate
        return sum(counted)

    assert cost(105) < cost(20) + len(content) / 10


UNDER_CAPS = """
import pathlib, resource, sys, psutil
from asr_core.data import Manifest
from asr_core.system.oom import is_out_of_memory

manifest = Manifest(pathlib.Path(sys.argv[1]))
lifted = resource.getrlimit(resource.RLIMIT_DATA)
cuts = [manifest.cut(row) for row in range(len(manifest))]
outcomes = set()
ballast = []
expected = [cut.load_audio().tobytes() for cut in cuts]
used = psutil.Process().memory_info().data
resource.setrlimit(resource.RLIMIT_DATA, (used + (24 << 20), lifted[1]))
try:
    while True:
        ballast.append(bytes(1 << 16))
except MemoryError:
    del ballast[-2:]
while ballast:
    del ballast[-1 - len(outcomes) ** 6 :]
    for cut, samples in zip(cuts, expected):
        try:
            outcomes.add("read" if cut.load_audio().tobytes() == samples else "wrong")
        except Exception as error:
            outcomes.add("no memory" if is_out_of_memory(error) else repr(error))
print(sorted(outcomes))
"""


def test_under_a_memory_cap_a_file_is_read_rightly_or_memory_is_blamed(tmp_path):
    rows = [{"path": f"{suffix}.{suffix}", "text": "A"} for suffix in ("m4a", "webm", "aac")]
    for row in rows:
        (tmp_path / row["path"]).write_bytes(as_kind(row["path"].partition(".")[0], SECOND[:4000]))
    (tmp_path / "capped.py").write_text(UNDER_CAPS)
    arguments = tmp_path / "capped.py", prepared(table_of(tmp_path, *rows)).folder
    done = run_warm(*arguments, cwd=tmp_path, env=os.environ | ENVIRONMENT)
    assert done.stdout == "['no memory', 'read']\n"


def test_a_playlist_opens_no_other_file(tmp_path):
    (tmp_path / "a.wav").write_bytes(as_kind("wav", SECOND))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with av.open(str(tmp_path / "list.wav")) as file:
        assert next(file.decode(audio=0)).samples
    assert isinstance(audio.scan(audio.Source(tmp_path / "list.wav")), audio.Unreadable)


@pytest.mark.parametrize("suffix", KINDS)
def test_damage_anywhere_gives_samples_or_a_reason(tmp_path, suffix):
    content = as_kind(suffix, SECOND)
    random = np.random.default_rng(0)
    for _ in range(12):
        damaged = bytearray(content)
        start = int(len(content) * random.random() ** 3)
        damaged[start : start + 8] = random.bytes(8)
        (path := tmp_path / f"a.{suffix}").write_bytes(damaged)
        if isinstance(header := audio.scan(audio.Source(path)), audio.Header):
            blocks = audio.read_blocks(audio.Source(path), header)
            assert sum(block.shape[1] for block in blocks) == header.frames
        else:
            assert path.name in header.reason


def test_channels_of_opposite_polarity_do_not_cancel(tmp_path):
    found = training_samples(tmp_path, "stereo.flac", as_kind("flac", np.stack([SECOND, -SECOND])))
    assert np.allclose(found, SECOND, atol=1e-4)


@given(st.lists(st.floats(-1, 1).filter(lambda x: abs(x) > 0.1), min_size=2, max_size=6))
def test_mixing_down_keeps_the_speech_whatever_the_gains_and_the_hum(gains):
    hum = 0.1 * np.sin(np.arange(len(SECOND)) * np.pi / 160) + 0.1
    mixed = audio.to_mono(np.outer(gains, SECOND) + hum)
    assert abs(mixed @ SECOND / (SECOND @ SECOND)) == pytest.approx(np.abs(gains).mean(), abs=0.03)


def test_hiss_does_not_hide_that_channels_are_opposed():
    voice = speech(1, 48_000)
    hiss = np.random.default_rng(0).normal(0, voice.std() / 3, (2, len(voice)))
    assert audio.to_mono(np.stack([voice, -voice]) + hiss) @ voice / (voice @ voice) > 0.95


def test_two_speakers_are_mixed_as_they_are():
    call = np.stack([FIRST[: len(SECOND)], SECOND])
    assert np.array_equal(audio.to_mono(call), call.mean(axis=0))


def test_noise_may_be_of_any_format(tmp_path):
    (tmp_path / "cafe.m4a").write_bytes(as_kind("m4a", FIRST))
    (tmp_path / "LICENSE").write_text("text")
    mixed = NoiseMixer(tmp_path, probability=1, snr_db=(10, 10))(SECOND, 16_000)
    assert lag_and_likeness(mixed - SECOND, FIRST)[1] > 0.9


def test_transcription_reads_the_same_also_from_a_pipe(trained, beeps, tmp_path):
    clean = audio_of(beeps, "2-1-0004")
    recognizer = Recognizer(trained.exp_dir)
    samples = soundfile.read(clean, dtype="float32")[0]
    expected = recognizer.transcribe(clean)
    assert expected
    header = as_kind("wav", samples[:1])[:-2]
    contents = {
        "opposed.flac": as_kind("flac", np.stack([samples, -samples])),
        "memo.m4a": encode(samples, 16_000, "ipod", "alac"),
        "take.wav": header + (samples * 32768).astype("<i2").tobytes(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        assert recognizer.transcribe(tmp_path / name) == expected, name
    os.mkfifo(pipe := tmp_path / "pipe")
    streamed = as_kind("flac", samples, seekable=False)
    threading.Thread(target=pipe.write_bytes, args=[streamed], daemon=True).start()
    assert recognizer.transcribe(pipe) == expected
    for name, content, seconds in [
        ("talk.mp3", untagged_mp3(), 8.0),
        ("joined.mp3", as_kind("mp3", FIRST) + as_kind("mp3", SECOND), 4.5),
        ("browser.webm", as_kind("webm", SECOND, seekable=False), 1.4),
    ]:
        (tmp_path / name).write_bytes(content)
        assert [*recognizer.segments(tmp_path / name)][-1].end == pytest.approx(seconds, abs=0.1)
