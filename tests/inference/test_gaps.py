"""A model that falls silent in the middle of speech is given that speech again."""

import numpy as np
import pytest

from asr_core.inference import Word
from asr_core.inference.offline.gaps import find_gaps
from asr_core.inference.windows import Window
from asr_core.layers import Encoding
from tests.inference.beeping import RATE, melodies, say
from tests.inference.scripted import scripted_recognizer

(TEXT,) = melodies(1, words=(32, 33))  # It takes 16 s.
FRAMES_PER_SECOND = 25


def skipping_recognizer(transducer, find_skipped):
    """It gives blanks in the slice of frames that `find_skipped` returns for a window's length."""
    recognizer = scripted_recognizer(transducer)
    heard = []

    def skip(model, inputs, output):
        heard.append(output.log_probs.size(1) / FRAMES_PER_SECOND)
        log_probs, hidden = output.log_probs.clone(), output.hidden.clone()
        for scores in (log_probs, hidden):
            scores[:, find_skipped(heard[-1])] = scores[:, -1:].clone()
        return Encoding(log_probs, output.lengths, hidden)

    recognizer._model.register_forward_hook(skip)
    return recognizer, heard


@pytest.mark.parametrize(
    "find_skipped",
    [
        lambda seconds: slice(None if seconds > 7 else 0),
        lambda seconds: slice(6 * FRAMES_PER_SECOND, None),
        lambda seconds: slice(100, 250) if seconds > 10 else slice(0),
    ],
    ids=["long windows", "the end", "the middle"],
)
def test_skipped_speech_gets_its_words_once_and_at_their_times(transducer, find_skipped):
    recognizer, _ = skipping_recognizer(transducer, find_skipped)
    assert recognizer.transcribe(say(TEXT), RATE) != TEXT
    recognizer._model.may_skip_speech = True
    transcript = recognizer.recognize(say(TEXT), RATE)
    assert transcript.text == TEXT
    starts = [word.start for word in transcript.words]
    assert starts == pytest.approx(np.arange(32) / 2 + 0.17, abs=0.15)


@pytest.mark.parametrize(("skipped", "passes"), [(slice(0), 1), (slice(None), 4)])
def test_only_sound_without_words_is_heard_again_and_not_for_ever(transducer, skipped, passes):
    recognizer, heard = skipping_recognizer(transducer, lambda seconds: skipped)
    recognizer._model.may_skip_speech = True
    recognizer.transcribe(say(TEXT), RATE)
    assert 16 * (passes - 1) < sum(heard) <= 16 * passes


def test_a_gap_is_where_a_second_of_sound_stands_out_between_the_words():
    times = np.arange(12 * RATE) / RATE
    sounds = (abs(times - 1) < 0.5) | (abs(times - 3) < 0.3) | (abs(times - 8) < 1)
    noise = np.random.default_rng(0).normal(0, 0.003, len(times))
    samples = (noise + 0.1 * sounds * np.sin(2 * np.pi * 500 * times)).astype(np.float32)
    window = Window(100 * RATE, 112 * RATE, 100 * RATE, samples, RATE)
    words = [Word("A", 100.5, 101.5, 1), Word("B", 105, 106, 1)]
    (gap,) = find_gaps(words, window)
    assert gap.span == (106, 112) and np.array_equal(gap.samples, samples[6 * RATE :])
    assert not list(find_gaps(words, window._replace(is_pause=True)))
    assert not list(find_gaps(words, window._replace(foreground=0.0)))
