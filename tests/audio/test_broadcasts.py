"""Transport streams whose tracks change, and live video, from a file and from a pipe."""

import numpy as np
import pytest

from asr_core.audio import live, mpegts, ogg
from tests.audio.encoding import speech
from tests.audio.films import RATE, Trickle, film, frames_until, from_file, from_pipe, time_of

FIRST = speech(2, seed=1)
MIDDLE = speech(2, seed=2)
LAST = speech(2, seed=3)
CHANGES = {
    "a second track": {"tracks": 2},
    "another PID": {"mpegts_start_pid": 0x200},
    "another codec": {"codec": "mp2"},
    "another program": {
        "mpegts_service_id": 7,
        "mpegts_pmt_start_pid": 0x300,
        "mpegts_start_pid": 0x200,
    },
    "a picture takes its PID": {"picture": frames_until(2)},
}


def broadcast(**change):
    """Return three pieces at 0, 3 and 6 s, of which the middle one has the change."""
    return [
        film(FIRST, "mpegts", start=1),
        film(MIDDLE, "mpegts", start=4, **change),
        film(LAST, "mpegts", start=7),
    ]


def assert_whole(found):
    for sound, start in ((FIRST, 0), (MIDDLE, 3), (LAST, 6)):
        assert time_of(found, sound, 1) == pytest.approx(start + 1, abs=0.1)


@pytest.mark.parametrize("change", CHANGES)
def test_the_sound_is_followed_through_a_change_and_back(tmp_path, change):
    content = b"".join(broadcast(**CHANGES[change]))
    found, header = from_file(tmp_path, content)
    assert not header.damage
    assert_whole(found)
    assert_whole(from_pipe(content))


def test_a_track_that_appears_after_the_file_has_been_probed_is_read(tmp_path):
    long = np.tile(FIRST, 30)
    options = {"codec": "mp2"}
    content = (
        film(long, "mpegts", start=1, **options)
        + film(MIDDLE, "mpegts", start=62, tracks=9, **options)
        + film(long, "mpegts", start=65, **options)
    )
    found, _ = from_file(tmp_path, content)
    assert len(found) / RATE == pytest.approx(124, abs=0.1)
    assert time_of(found, MIDDLE, 1) == pytest.approx(62, abs=0.1)


def test_a_broadcast_that_begins_without_sound_keeps_its_times(tmp_path):
    mute = film(FIRST, "mpegts", start=1, tracks=0, picture=frames_until(80))
    content = mute + film(LAST, "mpegts", start=81, picture=frames_until(2))
    for found in (from_file(tmp_path, content)[0], from_pipe(content)):
        assert time_of(found[80 * RATE :], LAST, 1) == pytest.approx(1, abs=0.01)


def test_blu_rays_packets_a_start_within_a_packet_and_a_hole_are_read(tmp_path):
    first, middle, last = broadcast(mpegts_start_pid=0x200)
    content = first + middle + bytes(188 * 1000) + last
    assert_whole(from_file(tmp_path, content[100:])[0])
    packets = (content[start : start + 188] for start in range(0, len(content), 188))
    assert_whole(from_file(tmp_path, b"".join(bytes(4) + each for each in packets))[0])


def test_joined_transport_streams_follow_each_other(tmp_path):
    found, _ = from_file(tmp_path, film(FIRST, "mpegts") + film(LAST, "mpegts"))
    assert time_of(found, FIRST, 1) == pytest.approx(1, abs=0.1)
    assert time_of(found, LAST, 1) == pytest.approx(3.1, abs=0.1)


@pytest.mark.parametrize("size", [1, 7, 188, 1000, 1 << 20])
def test_the_breaks_do_not_depend_on_how_the_bytes_arrive(size):
    links = [film(sound[:4000], "ogg") for sound in (FIRST, LAST)]
    pieces = broadcast(mpegts_start_pid=0x200)[:2]
    # A transport stream begins with the tables of services and of programs, which stay the same.
    for splitter, (first, second), offset in ((ogg, links, 0), (mpegts, pieces, 2 * 188)):
        content = first + second
        chunks = (content[start : start + size] for start in range(0, len(content), size))
        found = list(splitter.insert_breaks(chunks))
        assert b"".join(found) == content
        assert found.count(b"") == 1
        assert sum(map(len, found[: found.index(b"")])) == len(first) + offset


@pytest.mark.parametrize("container", ["mpegts", "flv", "matroska"])
def test_live_video_gives_its_sound_long_before_it_ends(container):
    content = film(np.tile(FIRST, 15), container, picture=frames_until(30), seekable=False)
    pipe = Trickle(content)
    blocks = live.decode_pipe(pipe, None)
    first = [next(blocks)[0] for _ in range(20)]
    assert pipe.content.tell() < len(content) / 4
    assert time_of(np.concatenate(first, axis=1)[0], FIRST, 0.5) == pytest.approx(0.5, abs=0.07)
