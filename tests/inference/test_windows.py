from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.inference.windows import cut_again, windows

RATE = 1000
KINDS = st.sampled_from(["speech", "faint speech", "room", "silence"])


def sound(*parts):
    random, pieces = np.random.default_rng(0), [[]]
    for kind, seconds in parts:
        times = np.arange(round(RATE * seconds)) / RATE
        syllables = np.sin(2 * np.pi * 2 * times) ** 4
        level = {"speech": 0.3 * syllables + 3e-4, "faint speech": 3e-3 * syllables + 3e-4}
        level |= {"room": 3e-4, "silence": 0, "note": 0.2}
        pieces.append(level[kind] * random.normal(size=len(times)))
    return np.concatenate(pieces).astype(np.float32)


def cut(samples, seconds, block=4096, avoids_silence=True):
    blocks = np.split(samples, range(block, len(samples), block))
    return list(windows(blocks, RATE, seconds, avoids_silence=avoids_silence))


def assert_tiled(found, samples, start, end, size):
    assert [start, *(x.end for x in found)] == [*(x.start for x in found), end]
    for each in found:
        assert 0 < each.end - each.start <= size and len(each.samples) <= size
        assert np.array_equal(each.samples, samples[each.first :][: len(each.samples)])


@given(
    st.lists(st.tuples(KINDS, st.floats(0.25, 9)), max_size=8),
    st.floats(1, 9),
    st.integers(9, 9999),
    st.booleans(),
)
def test_the_shares_tile_the_audio_and_all_speech_is_heard_in_its_share(
    parts, seconds, block, avoids
):
    samples = sound(*parts)
    found, is_heard = cut(samples, seconds, block, avoids), np.zeros(len(samples), bool)
    assert_tiled(found, samples, 0, len(samples), round(RATE * seconds))
    for each in found:
        is_heard[max(each.start, each.first) : min(each.end, each.first + len(each.samples))] = True
        if each.seconds >= 1:
            assert_tiled(list(cut_again(each)), samples, each.start, each.end, RATE * seconds)
    assert is_heard[abs(samples) > 5e-3].all()
    assert [x[:3] for x in cut(samples, seconds, 4096, avoids)] == [x[:3] for x in found]


@pytest.mark.parametrize("pause", ["room", "silence"])
def test_each_utterance_is_a_window_without_the_pauses_around_it(pause):
    parts = [
        (pause, 30),
        ("speech", 3),
        (pause, 1),
        ("faint speech", 2),
        (pause, 50),
        ("speech", 4),
    ]
    heard = [x.heard for x in cut(sound(*parts), 20) if x.seconds]
    expected = np.array([(30, 33), (34, 36), (86, 90)])
    assert np.array(heard) == pytest.approx(expected, abs=0.02 if pause == "silence" else 0.45)


@pytest.mark.parametrize("kind", ["speech", "note"])
def test_unbroken_sound_is_heard_twice_around_each_cut(kind):
    found = cut(sound((kind, 70)), 20)
    assert len(found) > 3 and found[0].first == 0 and found[-1].heard[1] == 70
    for before, after in pairwise(found):
        assert (after.heard[0], before.heard[1]) == pytest.approx(
            after.start / RATE + np.array([-2, 2])
        )


def test_a_long_window_is_used_in_full_where_there_is_no_pause():
    found = cut(sound(("speech", 90), ("room", 2), ("speech", 30), ("room", 2), ("speech", 5)), 100)
    assert [round(each.seconds) for each in found] == [90, 30, 5]


def test_a_recording_that_fits_is_heard_whole_but_for_digital_silence():
    (window,) = cut(sound(("room", 3), ("speech", 3), ("room", 3), ("speech", 3)), 20)
    assert window.heard == (0, 12)
    (window,) = cut(sound(("silence", 0.403), ("speech", 3), ("silence", 2)), 20)
    assert (window.start, window.end, window.first, len(window.samples)) == (0, 5403, 403, 3000)
    for samples, avoids in ((sound(("speech", 3), ("silence", x)), x < 1) for x in (0.3, 2)):
        assert [len(x.samples) for x in cut(samples, 20, 4096, avoids)] == [len(samples)]


def test_the_gaps_of_a_noise_gate_are_pauses_only_for_normalised_features():
    samples = sound(*[("note", 0.8), ("silence", 0.2)] * 30)
    assert len(cut(samples, 20)) == 30 and len(cut(samples, 20, 4096, False)) < 5
