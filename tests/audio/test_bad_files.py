"""One bad file never ends the others, and what is not a file's fault is not blamed on it."""

import errno
import os
from itertools import count

import av
import numpy as np
import pytest
import soundfile

from asr_core import audio
from asr_core.audio import ffmpeg, live
from asr_core.data.sources import try_decode
from asr_core.errors import Refused, Stopped
from asr_core.inference import Recognizer
from asr_core.inference.recordings import open_recording
from tests.audio.encoding import encode, speech
from tests.audio.films import RATE, Trickle, film, frames_until
from tests.corpora.support import prepared, table_of
from tests.inference.beeping import say

SOUND = speech(1.5)


def damaged_copies(content):
    for seed in range(16):
        random = np.random.default_rng(seed)
        copy = bytearray(content)
        if seed < 4:
            del copy[int(len(copy) * random.random()) :]
        for _ in range(seed // 4 * seed // 2):
            start = int(len(copy) * random.random() ** 2)
            copy[start : start + 2] = random.bytes(2)
        yield bytes(copy)


@pytest.mark.parametrize(
    "container", ["mp4", "matroska", "webm", "mpegts", "flv", "mpeg", "avi", "asf", "ogg"]
)
def test_a_cut_or_corrupted_video_gives_its_stated_samples_or_a_refusal(tmp_path, container):
    content = film(SOUND, container, picture=None if container == "ogg" else frames_until(1.4))
    read = 0
    for copy in [content, *damaged_copies(content)]:
        (tmp_path / "film").write_bytes(copy)
        try:
            with open_recording(tmp_path / "film", None) as recording:
                assert sum(map(len, recording.blocks)) == recording.samples
                read += 1
        except Refused as refusal:
            assert "film" in str(refusal)
        try:
            assert all(block.ndim == 2 for block, _ in live.decode_pipe(Trickle(copy), None))
        except audio.Undecodable as error:
            assert str(error)
    assert read


@pytest.fixture
def fail_with(monkeypatch):
    """Make FFmpeg's decoder raise an error, from the given packet on."""

    def install(error, packet=0):
        decode = ffmpeg.Decoder.decode
        calls = count()

        def failing(*arguments):
            if next(calls) >= packet:
                raise error
            return decode(*arguments)

        monkeypatch.setattr(ffmpeg.Decoder, "decode", failing)

    return install


@pytest.fixture
def pair(tmp_path):
    """Return a table of a file for FFmpeg and one for libsndfile."""
    (tmp_path / "bad.m4a").write_bytes(encode(SOUND, RATE, "ipod", "alac"))
    soundfile.write(tmp_path / "good.wav", say("DO RE"), RATE)
    rows = ({"path": name, "text": "DO RE"} for name in ("bad.m4a", "good.wav"))
    return table_of(tmp_path, *rows)


ALAC_PACKETS = 7  # So many calls measure the file. Later ones read it.


@pytest.mark.parametrize("packet", [0, ALAC_PACKETS + 1])
@pytest.mark.parametrize("error", [IndexError("odd"), av.error.MemoryError(12, "odd")])
def test_any_error_of_a_decoder_costs_a_batch_only_that_file(
    trained, pair, fail_with, error, packet
):
    fail_with(error, packet)
    recognizer = Recognizer(trained.exp_dir)
    bad, good = recognizer.recognize_all([pair.with_name("bad.m4a"), pair.with_name("good.wav")])
    assert isinstance(bad, Refused) and "odd" in str(bad)
    assert good.text == "DO RE"


@pytest.mark.parametrize("packet", [0, ALAC_PACKETS + 1])
def test_any_error_of_a_decoder_costs_an_audit_only_that_row(trained, pair, fail_with, packet):
    fail_with(ZeroDivisionError("odd"), packet)
    problems = {each.id: each.problem for each in Recognizer(trained.exp_dir).audit(pair)}
    assert "odd" in problems["bad"] and problems["good"] is None


def test_any_error_of_a_decoder_costs_a_preparation_only_that_row(pair, fail_with):
    fail_with(AssertionError("odd"))
    manifest = prepared(pair)
    assert manifest.id(0) == "good"
    assert "odd" in manifest.unreadable["bad"]["reason"]


@pytest.mark.parametrize(
    "error",
    [Stopped("Received SIGTERM."), MemoryError(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))],
)
def test_a_stop_a_full_disk_and_lack_of_memory_are_not_blamed_on_the_file(pair, fail_with, error):
    cut = prepared(pair).cut(0)
    path = pair.with_name("bad.m4a")
    with open_recording(path, None) as recording:
        fail_with(error)
        with pytest.raises(type(error)):
            list(recording.blocks)
    with pytest.raises(type(error)):
        audio.scan(audio.Source(path))
    with pytest.raises(type(error)):
        try_decode(cut.load_audio)


@pytest.mark.parametrize("rate", [1, 2_000_000_011])
def test_an_absurd_sampling_rate_is_refused(tmp_path, rate):
    content = bytearray(encode(SOUND, RATE, "wav", "pcm_s16le"))
    content[24:28] = rate.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    assert f"{rate} Hz" in audio.scan(audio.Source(tmp_path / "a.wav")).reason


@pytest.mark.parametrize("name", ["x" * 300, "a\0b", "~nobody-has-this-name/a.wav"])
def test_a_name_that_cannot_be_opened_is_refused(name):
    with pytest.raises(Refused, match="Cannot read"), open_recording(name, None):
        pass
