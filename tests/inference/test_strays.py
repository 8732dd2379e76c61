import json

import numpy as np
import pytest

from asr_core.inference import Recognizer, Word
from asr_core.inference.offline.strays import split_strays
from asr_core.inference.windows.cutting import Window, windows
from asr_core.inference.windows.levels import Levels
from tests.inference.beeping import RATE, say, sentences

TIMES = np.arange(12 * RATE) / RATE


def window_of(background, voice_db):
    """It begins at 100 s, and has a voice from 102 to 104 s, so much above the background."""
    noise = np.random.default_rng(0).normal(size=len(TIMES))
    if background == "babble":
        noise *= 10 ** (np.sin(2 * np.pi * 1.3 * TIMES) * np.sin(2 * np.pi * 0.4 * TIMES) / 5)
    voice = 10 ** (voice_db / 20) * np.sin(2 * np.pi * 500 * TIMES) * (abs(TIMES - 3) < 1)
    samples = (0.003 * (noise + voice)).astype(np.float32)
    foreground = Levels.measure(samples, RATE).foreground
    return Window(100 * RATE, 112 * RATE, 100 * RATE, samples, RATE, foreground=foreground)


def run_of(start, *confidences):
    times = start + 0.4 * np.arange(len(confidences))
    return [Word("A", x, x + 0.2, sure) for x, sure in zip(times, confidences, strict=True)]


@pytest.mark.parametrize(("background", "voice_db"), [("babble", 10), ("hiss", 0)])
def test_unsure_words_stay_only_where_a_voice_stands_out_from_the_background(background, voice_db):
    said = run_of(102.2, 0.3, 0.2, 0.6, 0.3)
    faint_but_sure = run_of(106, 0.97)
    made_up = run_of(108, 0.3, 0.6, 0.7, 0.2)
    window = window_of(background, voice_db)
    words = said + faint_but_sure + made_up
    assert split_strays(words, window) == (said + faint_but_sure, made_up)
    assert split_strays(words, window._replace(foreground=None)) == (words, [])


def test_a_loud_word_by_itself_stays_unless_it_is_unlikely():
    window = window_of("hiss", 30)
    assert split_strays(run_of(103, 0.6), window) == (run_of(103, 0.6), [])
    assert split_strays(run_of(103, 0.3), window) == ([], run_of(103, 0.3))


@pytest.mark.parametrize("deviation", [1e-4, 0.02])
def test_the_model_hears_a_long_pause_and_finds_no_word_in_it(trained, deviation):
    recognizer = Recognizer(trained.exp_dir)
    frames = []
    recognizer._model.register_forward_pre_hook(lambda _, inputs: frames.append(inputs[1].sum()))
    first, second = sentences(2)
    pause = np.random.default_rng(0).normal(0, deviation, 45 * RATE)
    samples = np.concatenate([pause, say(first), pause, say(second), np.zeros(30 * RATE)])
    transcript = recognizer.recognize(samples, RATE)
    assert transcript.text == f"{first} {second}"
    assert sum(frames) / 100 == pytest.approx(len(samples) / RATE - 30, abs=0.2)
    assert len(json.loads(transcript.format("json"))["strays"]) == len(transcript.strays)


def test_a_voice_far_below_another_is_transcribed_and_aligned(trained):
    texts = sentences(10)
    samples = np.concatenate([say(x) * (0.06 if n % 2 else 1) for n, x in enumerate(texts)])
    recognizer = Recognizer(trained.exp_dir)
    assert recognizer.transcribe(samples, RATE) == " ".join(texts)
    starts = np.cumsum([0, *(len(say(text)) / RATE for text in texts[:-1])])
    found = [line.start for line in recognizer.align(samples, texts, RATE)]
    assert found == pytest.approx(starts, abs=0.3)


def test_a_word_that_a_noise_gate_has_cut_out_is_not_its_own_background():
    samples = np.pad(window_of("babble", 30).samples[: RATE // 3], 15 * RATE)
    (window,) = (each for each in windows([samples], RATE, 20) if each.seconds)
    assert split_strays(run_of(15, 0.6), window) == (run_of(15, 0.6), [])


def test_music_in_a_quiet_recording_is_its_own_background():
    window = window_of("babble", 10)
    window = window._replace(foreground=window.foreground - 30)
    assert split_strays(run_of(108, 0.3, 0.6), window) == ([], run_of(108, 0.3, 0.6))
