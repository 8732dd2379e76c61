from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import iirpeak, lfilter

from asr_core.inference.windows.cutting import split_window, windows

RATE = 1000
KINDS = st.sampled_from(["speech", "faint speech", "room", "silence", "note"])


def sound(*parts):
    random = np.random.default_rng(0)
    pieces = [[]]
    for kind, seconds in parts:
        times = np.arange(round(RATE * seconds)) / RATE
        syllables = np.sin(2 * np.pi * 2 * times) ** 4
        level = {"speech": 0.3 * syllables + 3e-4, "faint speech": 3e-3 * syllables + 3e-4}
        level |= {"room": 3e-4, "silence": 0, "note": 0.2}
        pieces.append(level[kind] * random.normal(size=len(times)))
    return np.concatenate(pieces).astype(np.float32)


def cut(samples, seconds, block=4096, avoids_silence=True, bridges_pauses=False):
    blocks = np.split(samples, range(block, len(samples), block))
    options = {"avoids_silence": avoids_silence, "bridges_pauses": bridges_pauses}
    return list(windows(blocks, RATE, seconds, **options))


def of_speech(found):
    return [each for each in found if not each.is_pause]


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
    st.booleans(),
)
def test_the_shares_tile_the_audio_and_all_but_digital_silence_is_read_in_its_share(
    parts, seconds, block, avoids, bridges
):
    samples = sound(*parts)
    found = cut(samples, seconds, block, avoids, bridges)
    is_covered = np.zeros(len(samples), bool)
    assert_tiled(found, samples, 0, len(samples), round(RATE * seconds))
    for each in found:
        is_covered[max(each.start, each.first) : min(each.end, each.first + len(each.samples))] = (
            True
        )
        if each.seconds >= 1:
            assert_tiled(list(split_window(each)), samples, each.start, each.end, RATE * seconds)
    assert is_covered[samples != 0].all()
    assert [x[:3] for x in cut(samples, seconds, 4096, avoids, bridges)] == [x[:3] for x in found]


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
    spans = [x.span for x in of_speech(cut(sound(*parts), 20))]
    expected = np.array([(30, 33), (34, 36), (86, 90)])
    assert np.array(spans) == pytest.approx(expected, abs=0.02 if pause == "silence" else 0.45)


def test_unbroken_speech_is_read_twice_around_each_cut():
    found = cut(sound(("speech", 70)), 20)
    assert len(found) > 3 and found[0].first == 0 and found[-1].span[1] == 70
    for before, after in pairwise(found):
        assert (after.span[0], before.span[1]) == pytest.approx(
            after.start / RATE + np.array([-2, 2])
        )


def test_a_long_window_is_used_in_full_where_there_is_no_pause():
    found = cut(sound(("speech", 90), ("room", 2), ("speech", 30), ("room", 2), ("speech", 5)), 100)
    assert [round(each.seconds) for each in of_speech(found)] == [90, 30, 5]


def test_a_recording_that_fits_is_left_whole_but_for_digital_silence():
    (window,) = cut(sound(("room", 3), ("speech", 3), ("room", 3), ("speech", 3)), 20)
    assert window.span == (0, 12)
    found = cut(sound(("silence", 0.403), ("speech", 3), ("silence", 2)), 20)
    assert [(x.end, len(x.samples)) for x in found] == [(403, 0), (3403, 3000), (5403, 0)]
    for samples, avoids in ((sound(("speech", 3), ("silence", x)), x < 1) for x in (0.3, 2)):
        assert [len(x.samples) for x in cut(samples, 20, 4096, avoids)] == [len(samples)]


def test_the_gaps_of_a_noise_gate_are_pauses_only_for_normalised_features():
    samples = sound(*[("note", 0.8), ("silence", 0.2)] * 30)
    assert len(of_speech(cut(samples, 20))) == 30 and len(cut(samples, 20, 4096, False)) < 5


@pytest.mark.parametrize("bridges", [False, True])
def test_a_quiet_voice_that_follows_a_loud_one_at_once_gets_a_window_of_its_own(bridges):
    samples = sound(*[("speech", 5), ("faint speech", 7)] * 3)
    found = cut(samples, 20, bridges_pauses=bridges)
    assert not any(each.is_pause for each in found)
    expected = [(0, 5), (5, 12), (12, 17), (17, 24), (24, 29), (29, 36)]
    assert np.array([each.span for each in found]) == pytest.approx(np.array(expected), abs=0.3)


def test_a_window_bridges_the_brief_pauses_of_one_voice_and_no_others():
    turn = [("speech", 2), ("room", 1), ("speech", 2)]
    parts = [*turn, ("room", 3), *turn, ("room", 1), ("faint speech", 3), ("room", 9)]
    found = of_speech(cut(sound(*parts), 20, bridges_pauses=True))
    expected = np.array([(0, 5), (8, 13), (14, 17)])
    assert np.array([each.span for each in found]) == pytest.approx(expected, abs=0.45)
    assert len(of_speech(cut(sound(*parts), 20))) == 5


@pytest.mark.parametrize(("second", "cuts"), [(1, []), (1.6, [8])])
def test_a_window_that_bridges_pauses_ends_where_a_voice_of_another_timbre_begins(second, cuts):
    rate = 8000
    random = np.random.default_rng(0)

    def words(tract):
        """Twenty vowels with a short gap after each, all equally loud."""
        for _ in range(20):
            formant = tract * random.uniform(500, 800)
            vowel = lfilter(*iirpeak(formant, 3, rate), random.normal(size=rate // 5))
            yield np.pad(0.1 * vowel / vowel.std(), (0, rate // 5))

    samples = np.concatenate([*words(1), *words(second)])
    samples = (samples + random.normal(0, 1e-4, len(samples))).astype(np.float32)
    found = windows([samples], rate, 20, whole_if_short=False, bridges_pauses=True)
    assert [each.start / rate for each in found] == pytest.approx([0, *cuts], abs=0.25)
