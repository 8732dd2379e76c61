"""The same speech in all that PyAV can write, read back with the right length and position."""

import io
import random
from functools import cache
from itertools import product

import av
import numpy as np
import pytest

from asr_core import audio
from asr_core.audio import indexing
from tests.audio.encoding import encode, encoders, lag_and_likeness, speech

SECONDS = 1.3
RATES = (8000, 11_025, 16_000, 22_050, 32_000, 44_100, 48_000, 96_000)
LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.1", "7.1")
# These write several files, to an address, or only checksums.
NOT_ONE_FILE = {"dash", "hls", "hds", "smoothstreaming", "segment", "stream_segment", "ssegment"}
NOT_ONE_FILE |= {"rtp", "rtp_mpegts", "rtsp", "sap", "whip", "tee", "fifo", "image2", "webm_chunk"}
NOT_ONE_FILE |= {"crc", "hash", "md5", "streamhash", "uncodedframecrc"}
NOT_ONE_FILE |= {"framecrc", "framehash", "framemd5"}
# Files that do not record their rate or their layout, and what a reader has to assume.
IMPLIED = dict.fromkeys(["alaw", "mulaw"], (8000, "mono")) | {"g722": (16_000, "mono")}
IMPLIED |= dict.fromkeys(["aptx", "aptx_hd"], (48_000, "stereo")) | {"dfpwm": (48_000, "mono")}
BARE = {
    f"{kind}{bits}{end}"
    for kind in "suf"
    for bits in (8, 16, 24, 32, 64)
    for end in ("", "le", "be")
}
BARE |= {"vidc"}
NO_SPEECH = {"anull", "comfortnoise"}
# FFmpeg's own round trip is broken: FLV has no flag for the byte order, and this AIFF no rate.
BROKEN = {("flv", "pcm_s16be"), ("aiff", "adpcm_ima_ws")}
# FFmpeg plays back nothing that it writes in this container, and is slow to find that out.
NEVER_PLAYS = "asf_stream"
cached_speech = cache(speech)


@cache
def pairs():
    found = []
    for name in sorted(av.formats_available - NOT_ONE_FILE - BARE):
        if (form := av.ContainerFormat(name)).is_output and not form.no_file:
            with av.open(io.BytesIO(), "w", name) as output:
                takes = output.supported_codecs
            codecs = (n for n, x in encoders().items() if {n, x.canonical_name} & takes)
            found += [(name, codec) for codec in codecs if codec not in NO_SPEECH]
    return [pair for pair in found if pair not in BROKEN]


def shapes(container, codec):
    if container in IMPLIED:
        return [IMPLIED[container]]
    if codec.startswith("g726"):  # at other rates, a file does not say how wide its samples are
        return [(8000, "mono")]
    if container == "voc":  # it rounds other rates, and FFmpeg loses samples of other layouts
        return [(8000, "mono"), (8000, "stereo")]
    if container == "flv" and codec != "aac":  # its writer aborts the process on others
        return [(8000 if "law" in codec else 22_050, "mono")]
    rates = encoders()[codec].audio_rates or RATES
    if container == "smjpeg":  # its header has 16 bits for the rate, and a higher one wraps round
        rates = [rate for rate in rates if rate < 1 << 16]
    return list(product(rates, LAYOUTS))


def write_playable(folder, container, codec, rate, layout, seekable):
    """Return the file's path, or None if PyAV cannot write it or FFmpeg does not play it."""
    samples = np.tile(cached_speech(SECONDS, rate), (av.AudioLayout(layout).nb_channels, 1))
    options = None
    if not seekable and container in ("mp4", "mov", "ipod", "3gp", "3g2", "psp", "f4v"):
        options = {"movflags": "empty_moov+delay_moov", "frag_duration": "300000"}
    path = folder / f"speech.{min(av.ContainerFormat(container).extensions, default=container)}"
    try:
        path.write_bytes(
            encode(samples, rate, container, codec, layout, seekable=seekable, options=options)
        )
        with av.open(str(path)) as file:
            played = [(frame.samples, frame.rate) for frame in file.decode(audio=0)]
    except (av.FFmpegError, ValueError, OSError, IndexError):
        return None
    is_complete = sum(count / its_rate for count, its_rate in played) > SECONDS - 0.1
    return path if is_complete or container in IMPLIED else None


def check(path, draw, about):
    source = audio.Source(path)
    header = audio.scan(source)
    assert isinstance(header, audio.Header) and not header.damage, (about, header)
    assert header.ffmpeg is None or not header.ffmpeg.edits, (about, header.ffmpeg.edits)
    # An encoder adds a delay and fills its last block, and not every container can say so.
    assert -0.04 < header.seconds - SECONDS < 0.3, (about, header.seconds)

    def read(first, count):
        return audio.read(source, header.find_route(first, count), *header[1:3], first, count)

    whole = read(0, header.frames)
    assert whole.shape == (header.channels, header.frames), about
    lag, likeness = lag_and_likeness(audio.to_mono(whole), cached_speech(SECONDS, header.rate))
    max_lag = max(0, header.seconds - SECONDS) + 0.04
    assert likeness > 0.7 and -0.04 <= lag / header.rate <= max_lag, (about, lag, likeness)
    first = draw.randrange(header.frames * 2 // 3, header.frames * 4 // 5)
    count = header.frames // 5
    error = read(first, count) - whole[:, first : first + count]
    tolerance = 2e-3  # some codecs add random noise, or forget a wrong start only slowly
    assert np.square(error).sum() <= tolerance * np.square(whole[:, first:][:, :count]).sum(), about
    if about[1] in ("flac", "alac", "wavpack", "tta") or about[1].startswith("pcm_"):
        assert not error.any(), about


@pytest.fixture(autouse=True)
def _every_recording_is_long(monkeypatch):
    monkeypatch.setattr(indexing, "LONG_SECONDS", 0.5)


def check_file_and_stream(folder, container, codec, draw):
    """Check a drawn rate and layout, or else any that PyAV takes, and yield what was checked."""
    possible = shapes(container, codec)
    plain = [(rate, layout) for rate, layout in possible if layout in LAYOUTS[:2]]
    for seekable in (True, False):
        for shape in [draw.choice(possible), *plain[:2], *plain[-4:]]:
            if path := write_playable(folder, container, codec, *shape, seekable):
                about = (container, codec, *shape, seekable)
                check(path, draw, about)
                yield about
                break


def test_every_container_every_codec_every_rate_and_every_layout(tmp_path):
    draw = random.Random(0)
    done = []
    containers = set()
    codecs = set()
    for container, codec in draw.sample(pairs(), len(pairs())):
        if container != NEVER_PLAYS and (container not in containers or codec not in codecs):
            for about in check_file_and_stream(tmp_path, container, codec, draw):
                done.append(about)
                containers.add(container)
                codecs.add(codec)
    assert len(containers) > 55 and containers >= {"mp4", "webm", "ogg", "mp3", "3gp", "wav"}
    assert len(codecs) > 55 and codecs >= {"aac", "libopus", "libmp3lame", "pcm_mulaw", "g722"}
    assert {about[2] for about in done} >= set(RATES) and {x[3] for x in done} == set(LAYOUTS)
    assert sum(not seekable for *_, seekable in done) > 60


@pytest.mark.long
def test_every_codec_in_every_container(tmp_path):
    draw = random.Random(1)
    assert sum(1 for pair in pairs() for _ in check_file_and_stream(tmp_path, *pair, draw)) > 600


@pytest.mark.long
def test_every_codec_at_every_rate_in_every_layout(tmp_path):
    draw = random.Random(0)
    count = 0
    for codec in sorted({codec for _, codec in pairs()}):
        containers = [container for container, each in pairs() if each == codec]
        for shape in product(encoders()[codec].audio_rates or RATES, LAYOUTS):
            for container in draw.sample(containers, min(3, len(containers))):
                seekable = draw.random() < 0.5
                if shape in shapes(container, codec) and (
                    path := write_playable(tmp_path, container, codec, *shape, seekable)
                ):
                    check(path, draw, (container, codec, *shape, seekable))
                    count += 1
                    break
    assert count > 1000
