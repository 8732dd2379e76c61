"""Times are on the player's clock, whatever a container's sound track lacks."""

import io
import json
import re
from collections import deque

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr_core import audio
from asr_core.audio import indexing, libsndfile, live
from asr_core.audio.clock import Clock, Timing
from asr_core.audio.edits import (
    Edit,
    apply_edits,
    apply_edits_to_blocks,
    select_edits,
    to_decoded_sample,
)
from asr_core.audio.header import Index
from asr_core.inference import Recognizer
from tests.audio.encoding import encode, speech
from tests.audio.films import (
    RATE,
    Trickle,
    delayed,
    film,
    frames_until,
    from_file,
    from_pipe,
    time_of,
    without,
)
from tests.corpora.support import prepared, samples_of, table_of
from tests.inference.beeping import say

SOUND = speech(5)
CONTAINERS = ["mp4", "matroska", "webm", "mpegts", "flv"]
# TS and FLV have no negative times, so their writers move everything by the encoder's delay.
NEAR = 0.07


def played(folder, container, sound=SOUND, **options):
    """Return the samples of a video, which must be the same from a file and from a pipe."""
    if container == "mp4":
        options["movflags"] = "faststart+frag_keyframe+delay_moov"
    content = film(sound, container, **options)
    found, header = from_file(folder, content)
    assert not header.damage
    piped = from_pipe(content)
    assert len(piped) == pytest.approx(len(found), abs=0.02 * RATE)
    np.testing.assert_allclose(piped[: len(found)], found[: len(piped)], atol=1e-3)
    return found


def stretch(found, start, end):
    return found[round(start * RATE) : round(end * RATE)]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("start", "end"), [(-1, 2), (1, 2.5), (3.5, 9)])
def test_what_the_track_lacks_is_digital_silence(tmp_path, container, start, end):
    found = played(tmp_path, container, picture=frames_until(5), due=without(start, end))
    assert len(found) / RATE == pytest.approx(5, abs=0.2)
    assert time_of(found, SOUND, 3) == pytest.approx(3, abs=NEAR)
    assert not stretch(found, max(0, start + 0.15), end - 0.05).any()


@pytest.mark.parametrize("container", CONTAINERS)
def test_sound_that_starts_before_the_picture_starts_the_clock(tmp_path, container):
    found = played(tmp_path, container, picture=frames_until(5, start=2), start=100)
    assert time_of(found, SOUND, 1) == pytest.approx(1, abs=NEAR)


@pytest.mark.parametrize("shift", [-2, 2])
def test_an_edit_list_hides_or_delays_the_start_of_the_sound(tmp_path, shift):
    content = film(SOUND, "mp4", picture=frames_until(3), due=delayed(-1, shift))
    assert b"elst" in content
    assert time_of(from_file(tmp_path, content)[0], SOUND, 3) == pytest.approx(3 + shift, abs=0.002)


def test_an_avi_file_says_only_when_its_sound_starts(tmp_path):
    content = bytearray(film(SOUND, "avi", picture=frames_until(7), codec="pcm_s16le"))
    start = content.index(b"auds") + 28  # in the header of the track, which counts samples
    content[start : start + 4] = (2 * RATE).to_bytes(4, "little")
    assert time_of(from_file(tmp_path, content)[0], SOUND, 1) == pytest.approx(3, abs=0.002)


@pytest.mark.parametrize("ticks", [0, 500])
def test_vorbis_in_an_avi_file_starts_with_its_first_packet(tmp_path, ticks):
    content = bytearray(encode(np.stack([SOUND, SOUND]), RATE, "avi", "vorbis"))
    start = content.index(b"auds") + 28  # The track's header counts 250 ticks a second.
    content[start : start + 4] = ticks.to_bytes(4, "little")
    for found in (from_file(tmp_path, content)[0], from_pipe(content)):
        assert time_of(found, SOUND, 1) == pytest.approx(1 + ticks / 250, abs=NEAR)


def test_single_lost_packets_are_filled_where_they_were(tmp_path):
    found = played(tmp_path, "webm", due=lambda x: None if round(x * 50) in (50, 60, 150) else x)
    for seconds in (0.5, 2, 4):
        assert time_of(found, SOUND, seconds) == pytest.approx(seconds, abs=0.003)
    assert not stretch(found, 2.997, 3.01).any()


@pytest.mark.parametrize("container", ["matroska", "mp4", "flv"])
def test_jitter_inserts_nothing(tmp_path, container):
    random = np.random.default_rng(0)

    def due(seconds):
        return seconds + random.uniform(0, 0.06) if 0.2 < seconds < 4.8 else seconds

    plain = played(tmp_path, container)
    assert np.array_equal(played(tmp_path, container, due=due), plain)


def test_a_transport_stream_may_wrap_round_in_a_gap(tmp_path):
    options = {"picture": frames_until(5), "due": without(1.5, 2.5)}
    found = played(tmp_path, "mpegts", start=2**33 // 90_000 - 2, **options)
    assert time_of(found, SOUND, 4) == pytest.approx(4, abs=NEAR)


@pytest.mark.parametrize(("container", "jump"), [("mpegts", 200), ("matroska", 3 * 86_400)])
def test_a_wild_jump_adds_no_silence_and_is_reported(tmp_path, caplog, container, jump):
    found = played(tmp_path, container, due=delayed(2, jump))
    assert np.array_equal(found, played(tmp_path, container))
    assert "timestamps jump" in caplog.text


@pytest.mark.parametrize("container", ["mpegts", "flv"])
@pytest.mark.parametrize("after", [-1, 2])
def test_the_picture_vouches_for_a_long_gap(tmp_path, container, after):
    found = played(tmp_path, container, picture=frames_until(105), due=delayed(after, 100))
    assert time_of(found[100 * RATE :], SOUND, 4) == pytest.approx(4, abs=NEAR)


def test_a_long_gap_comes_in_small_blocks(tmp_path):
    (tmp_path / "a.mka").write_bytes(film(SOUND, "matroska", due=delayed(2, 1000)))
    source = audio.Source(tmp_path / "a.mka")
    piped = (block for block, _ in live.decode_pipe(Trickle(source.path.read_bytes()), None))
    for blocks in (audio.read_blocks(source, audio.scan(source)), piped):
        sizes = [block.shape[1] for block in blocks]
        assert sum(sizes) / RATE == pytest.approx(1005, abs=0.15)
        assert max(sizes) < 5 * RATE


def as_vorbis(samples, rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="OGG")
    return file.getvalue()


@pytest.mark.parametrize("codec", ["vorbis", "opus"])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_lost_ogg_page_moves_nothing_after_it(tmp_path, monkeypatch, codec, is_long):
    if is_long:
        monkeypatch.setattr(libsndfile, "_MAX_SAMPLES_AT_ONCE", 0)
    content = as_vorbis(SOUND) if codec == "vorbis" else film(SOUND, "ogg")
    pages = [match.start() for match in re.finditer(b"OggS", content)]
    content = content[: pages[3]] + content[pages[4] :]
    found, header = from_file(tmp_path, content)
    assert header.damage
    for samples in (found, from_pipe(content)):
        assert time_of(samples, SOUND, 3.5) == pytest.approx(3.5, abs=0.03)


def test_vorbis_with_blocks_of_both_sizes_has_no_gaps(tmp_path, monkeypatch):
    monkeypatch.setattr(libsndfile, "_MAX_SAMPLES_AT_ONCE", 0)
    clicks = np.tile(SOUND, 3)
    clicks[:: RATE // 3] = 0.9
    found, _ = from_file(tmp_path, as_vorbis(clicks))
    assert np.array_equal(found, soundfile.read(tmp_path / "film", dtype="float32")[0])


def test_the_links_of_a_chained_ogg_follow_each_other(tmp_path):
    content = (
        as_vorbis(speech(1, 48_000, seed=1), 48_000) + film(SOUND, "ogg") + as_vorbis(SOUND[::-1])
    )
    for found in (from_file(tmp_path, content)[0], from_pipe(content)):
        assert time_of(found, SOUND, 2) == pytest.approx(3, abs=0.01)
        assert time_of(found, SOUND[::-1], 2) == pytest.approx(8, abs=0.01)


def edits_of(stamps, end=np.inf):
    """Return the time and the size of each edit in seconds, for packets of 20 ms."""
    clock = Clock()
    clock.start_part(Timing(0, 3600, end), continues=False)
    for stamp in stamps:
        clock.add_audio(stamp, 20, 1000)
    clock.finish()
    return [(edit.time / 1000, edit.size / 1000) for edit in clock.edits]


TIMES = np.arange(5000) / 50


@pytest.mark.parametrize("error", [-86_400, -16, -0.3, 0.3, 16, 86_400])
@pytest.mark.parametrize("packets", [1, 250])
def test_timestamps_that_are_wrong_for_a_while_shift_nothing_after_them(error, packets):
    stamps = TIMES.copy()
    stamps[2000 : 2000 + packets] += error
    stamps[4000:] += 3
    edits = edits_of(stamps)
    assert edits[-1] == (80, 3)
    assert sum(size for _, size in edits) == pytest.approx(3)
    assert len(edits) == 1 or (packets, error) == (250, -0.3)


def test_a_timestamp_past_the_stated_end_is_no_gap():
    stamps = np.where(TIMES < 99, TIMES, TIMES + 1000)
    assert edits_of(stamps) == [(99, 1000)]
    assert not edits_of(stamps, end=100)


def test_a_burst_of_late_packets_is_no_gap():
    assert not edits_of(np.where((TIMES > 10) & (TIMES < 10.6), 10.6, TIMES))


@pytest.mark.parametrize("speed", [0.995, 1.005])
def test_a_drifting_clock_is_followed(speed):
    added = sum(size for _, size in edits_of(TIMES * speed))
    assert added == pytest.approx(100 * (speed - 1), abs=0.11)


def test_timestamps_that_are_all_wrong_cost_little_sound_and_no_days_of_silence():
    assert sum(size for _, size in edits_of(TIMES / 2)) > -1.5
    assert not edits_of(np.zeros(500))[1:]
    assert sum(size for _, size in edits_of(TIMES * 100_000)) < 13 * 3600


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(-5, 9).filter(bool)), max_size=6),
    st.integers(0, 60),
    st.integers(1, 60),
    st.integers(1, 20),
)
def test_any_stretch_and_any_blocks_agree_with_the_whole(steps, first, count, block):
    track = np.arange(1, 201, dtype=np.float32)[None]
    expected = []
    edits = []
    sample = 0
    for unedited, size in steps:
        expected += track[0, sample : sample + unedited].tolist()
        edits.append(Edit(sample + unedited, size, len(expected)))
        expected += [0] * size
        sample += unedited + max(0, -size)
    expected += track[0, sample:].tolist()
    blocks = np.split(track, range(block, 200, block), axis=1)
    assert (
        np.concatenate(list(apply_edits_to_blocks(blocks, deque(edits))), 1)[0].tolist() == expected
    )
    needed = select_edits(edits, first, count)
    decoded = track[:, to_decoded_sample(needed, first) : to_decoded_sample(needed, first + count)]
    assert apply_edits(decoded, needed, first, count)[0].tolist() == expected[first:][:count]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_tables_times_give_the_samples_that_transcription_has_there(
    tmp_path, monkeypatch, container
):
    monkeypatch.setattr(indexing, "LONG_SECONDS", 2)

    def due(seconds):
        return None if seconds < 1 or 2 < seconds < 3 else seconds

    codec = {"mp4": "alac", "matroska": "flac", "mpegts": "mp2"}[container]
    content = film(SOUND, container, picture=frames_until(7), due=due, codec=codec)
    whole, header = from_file(tmp_path, content)
    assert len(header.ffmpeg.seek_points) and len(header.ffmpeg.edits) == 3
    starts = [0, 0.5, 1.5, 2.5, 2.625, 4, 4.5, 6]
    ends = [0.5, 1.75, 3.5, 2.75, 4, 4.5, 6, 6.5]
    spans = dict(zip(starts, ends, strict=True))
    rows = ({"path": "film", "text": "A", "start": x, "end": spans[x]} for x in spans)
    manifest = prepared(table_of(tmp_path, *rows))
    for row in range(len(spans)):
        start = manifest.cut(row).start
        expected = stretch(whole, start, spans[start])
        np.testing.assert_allclose(samples_of(manifest, row), expected, atol=1e-3)


def test_a_route_keeps_the_layout_that_prepared_sets_store():
    points = np.array([[n * RATE, 10 * n, 100 * n, 7 * n, n] for n in range(5)])
    index = Index([(0, 500)], [0], points, [Edit(sample=5, size=2, time=5)])
    route = audio.Header(5 * RATE, RATE, 1, index).find_route(3 * RATE + 9, 1)
    assert json.loads(json.dumps(route)) == {
        "parts": [[0, 500]],
        "sample": 0,
        "marks": [[2 * RATE, 20, 200, 14, 2], [3 * RATE, 30, 300, 21, 3]],
        "edits": [[5, 2, 5]],
    }
    point = route["marks"][1]
    assert (point.number, point.position, point.time, point.checksum) == (30, 300, 21, 3)


def test_a_clip_that_a_timestamp_has_stretched_is_left_out_alone(tmp_path):
    (tmp_path / "good.mp4").write_bytes(film(SOUND, "mp4"))
    (tmp_path / "bad.mp4").write_bytes(film(SOUND, "mp4", due=delayed(2, 1000)))
    rows = ({"path": f"{name}.mp4", "text": "A"} for name in ("bad", "good"))
    manifest = prepared(table_of(tmp_path, *rows))
    assert len(manifest) == 1
    assert "timestamps" in manifest.unreadable["bad"]["reason"]


def test_words_and_aligned_lines_are_on_the_players_clock(trained, tmp_path):
    recognizer = Recognizer(trained.exp_dir)
    sound = say("DO RE MI FA").astype(np.float32)
    starts = []
    for delay in (0, 4):
        path = tmp_path / f"{delay}.mkv"
        options = {"picture": frames_until(7), "due": delayed(-1, delay), "codec": "flac"}
        path.write_bytes(film(sound, "matroska", **options))
        words = recognizer.recognize(path).words
        assert [word.text for word in words] == ["DO", "RE", "MI", "FA"]
        starts.append([words[-1].start, recognizer.align(path, ["DO RE", "MI FA"])[1].start])
    assert np.subtract(starts[1], starts[0]) == pytest.approx([4, 4], abs=0.15)
