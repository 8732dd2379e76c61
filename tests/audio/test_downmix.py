"""A known channel layout is mixed down as FFmpeg does it, on every path."""

import io

import av
import numpy as np
import pytest
import soundfile

from asr_core.inference.align import audit
from asr_core.inference.recordings import open_recording
from tests.audio.encoding import encode, lag_and_likeness, speech
from tests.audio.films import RATE, from_file, from_pipe
from tests.corpora.support import prepared, samples_of, table_of

VOICES = np.stack([speech(1, seed=seed) for seed in range(8)])


def by_ffmpeg(channels, layout):
    """Return what `ffmpeg -ac 1` writes to a WAV file."""
    frame = av.AudioFrame.from_ndarray(
        (channels.T * 2**15).astype("i2").reshape(1, -1), "s16", layout
    )
    frame.rate = RATE
    resampler = av.AudioResampler("s16", "mono")
    frames = resampler.resample(frame) + resampler.resample(None)
    return np.concatenate([each.to_ndarray()[0] for each in frames]) / 2**15


def on_each_path(folder, content):
    """Return the samples of training, of an audit and of transcription."""
    (folder / "mix").write_bytes(content)
    manifest = prepared(table_of(folder, {"path": "mix", "text": "A"}))
    with open_recording(folder / "mix", None) as recording:
        transcribed = np.concatenate(list(recording.blocks))
    audited = np.concatenate(audit.load_recording(manifest.entry(0)).blocks)
    return samples_of(manifest), audited, transcribed


@pytest.mark.parametrize(
    ("container", "codec", "layout"),
    [
        ("wav", "pcm_s16le", "5.1"),
        ("wav", "pcm_s16le", "2.1"),
        ("wav", "pcm_s16le", "3.0"),
        ("flac", "flac", "5.1(side)"),
        ("matroska", "flac", "6.1"),
    ],
)
def test_a_known_layout_is_mixed_as_by_ffmpeg(tmp_path, container, codec, layout):
    channels = VOICES[: av.AudioLayout(layout).nb_channels]
    content = encode(channels, RATE, container, codec, layout)
    for found in (*on_each_path(tmp_path, content), from_pipe(content)):
        np.testing.assert_allclose(found, by_ffmpeg(channels, layout), atol=2e-4)


@pytest.mark.parametrize("codec", ["vorbis", "libopus"])
def test_ogg_has_its_channels_in_another_order(tmp_path, codec):
    if codec == "vorbis":
        file = io.BytesIO()
        soundfile.write(file, VOICES[[0, 2, 1, 4, 5, 3]].T, RATE, format="OGG")
        content = file.getvalue()
    else:
        content = encode(VOICES[:6], RATE, "ogg", codec, "5.1")
    for found in (*on_each_path(tmp_path, content), from_pipe(content)):
        assert lag_and_likeness(found, by_ffmpeg(VOICES[:6], "5.1"))[1] > 0.98


def test_microphones_without_a_layout_are_averaged_and_do_not_cancel(tmp_path):
    file = io.BytesIO()
    soundfile.write(file, np.outer(VOICES[0], [1, 1, -1, 1, -1, -1]), RATE, "FLOAT", format="WAV")
    for found in on_each_path(tmp_path, file.getvalue()):
        np.testing.assert_allclose(found, VOICES[0], atol=1e-6)


def test_a_named_channel_of_a_surround_file_is_read_alone(tmp_path):
    (tmp_path / "mix.wav").write_bytes(encode(VOICES[:6], RATE, "wav", "pcm_s16le", "5.1"))
    manifest = prepared(table_of(tmp_path, {"path": "mix.wav", "text": "A", "channel": "B"}))
    np.testing.assert_allclose(samples_of(manifest), VOICES[1], atol=1e-4)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_a_programme_may_switch_between_stereo_and_surround(tmp_path, order):
    parts = [
        encode(VOICES[6:], RATE, "flac", "flac"),
        encode(VOICES[:6], RATE, "flac", "flac", "5.1"),
    ]
    expected = [VOICES[6:].mean(axis=0), by_ffmpeg(VOICES[:6], "5.1")]
    found, _ = from_file(tmp_path, b"".join(parts[order]))
    np.testing.assert_allclose(found, np.concatenate(expected[order]), atol=2e-4)
