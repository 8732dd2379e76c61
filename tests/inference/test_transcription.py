from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding.candidates import Candidate
from asr_core.errors import Refused
from asr_core.inference import Recognizer, Word
from asr_core.inference.offline.transcription import _merge_overlaps, _Part
from asr_core.inference.windows import cutting
from tests.inference.beeping import RATE, record, say, sentences
from tests.inference.scripted import scripted_recognizer


@pytest.mark.parametrize("method", ["greedy", "prefix_beam", "attention_rescoring"])
def test_a_long_recording_gives_the_words_of_its_utterances_at_their_times(
    tmp_path, trained, method
):
    recognizer = Recognizer(trained.exp_dir, method=method, attention_weight=0.1)
    texts = sentences(8)
    spans = record(tmp_path / "long.wav", texts)
    found = recognizer.recognize(tmp_path / "long.wav")
    assert found.text == " ".join(texts) == recognizer.transcribe(tmp_path / "long.wav")
    beeps = np.concatenate([np.arange(start + 0.25, end, 0.5) for start, end in spans])
    assert [word.start for word in found.words] == pytest.approx(beeps, abs=0.2)
    assert all(word.start < word.end and 0.3 < word.confidence <= 1 for word in found.words)
    assert found.duration == spans[-1, 1] + 1


def test_a_word_that_could_be_another_has_a_low_confidence(transducer):
    sound = say("DO FA RE DO")
    sound[RATE : 3 * RATE // 2] = (sound + say("DO FA MI DO"))[RATE : 3 * RATE // 2] / 2
    words = scripted_recognizer(transducer).recognize(sound, RATE).words
    assert [word.confidence for word in words] == pytest.approx([1, 1, 0.5, 1], abs=0.1)


def test_a_cut_in_the_middle_of_a_word_does_not_cost_it(trained, monkeypatch):
    (text,) = sentences(1, words=(60, 61))
    monkeypatch.setattr(cutting, "find_quietest", lambda samples, width: int(abs(samples).argmax()))
    recognizer = Recognizer(trained.exp_dir, window_seconds=4)
    assert recognizer.transcribe(say(text), RATE) == text
    monkeypatch.setattr(cutting, "_CONTEXT_SECONDS", 0)
    assert recognizer.transcribe(say(text), RATE) != text


@given(st.floats(0, 0.3), st.integers(0, 1000))
def test_windows_that_time_a_word_differently_give_it_once(offset, seed):
    random = np.random.default_rng(seed)
    said = offset + 0.3 * np.arange(60)

    def part(start, end, first, last):
        times = said + random.uniform(-0.05, 0.05, len(said))
        words = [Word(str(n), x, x + 0.04, 1) for n, x in enumerate(times) if first <= x < last]
        return _Part(start, end, first, last, words)

    parts = _merge_overlaps([part(0, 6, -1, 8), part(6, 12, 4, 14), part(12, 20, 10, 20)])
    assert [word.text for each in parts for word in each.words] == list(map(str, range(60)))


def test_recordings_share_batches_which_shrink_to_fit_and_a_bad_one_stands_alone(trained, tmp_path):
    recognizer = Recognizer(trained.exp_dir)
    texts = sentences(20, words=(4, 6))
    sizes = []

    def limited(model, inputs):
        sizes.append(len(inputs[1]))
        torch.empty(1 << 60 if sizes[-1] > 6 else 0, dtype=torch.uint8)

    recognizer._model.register_forward_pre_hook(limited)
    sounds = [say(text) for text in texts]
    sounds[3:3] = [tmp_path / "lost.wav", np.full(9, np.nan), []]
    found = list(recognizer.recognize_all(sounds, RATE))
    assert [each.text for each in found[:3] + found[5:]] == [*texts[:3], "", *texts[3:]]
    assert "No such file" in str(found[3]) and "not finite" in str(found[4])
    assert sizes[0] > 6 and sum(size for size in sizes if size <= 6) == 20 and len(sizes) < 10


@pytest.mark.parametrize("options", [{}, {"method": "prefix_beam"}])
def test_hotwords_tip_the_balance_and_need_a_search_that_takes_them(transducer, tmp_path, options):
    sound = (say("DO RE FA") + say("DO MI FA")) / 2
    (tmp_path / "words.txt").write_text("\ufeffDo re fa!\r\n\r\n")
    for hotwords, expected in ((tmp_path / "words.txt", "DO RE FA"), (["do mi fa"], "DO MI FA")):
        recognizer = scripted_recognizer(transducer, hotwords=hotwords, **options)
        assert recognizer.transcribe(sound, RATE) == expected
    with pytest.raises(Refused, match="greedy takes no hotwords"):
        Recognizer(transducer.exp_dir, hotwords=["DO"], method="greedy")


def test_a_search_that_gives_words_without_tokens_gets_times_even_if_they_cannot_fit(trained):
    """As the one through a graph does."""
    recognizer = Recognizer(trained.exp_dir)
    sound = say("DO RE MI")
    expected = recognizer.recognize(sound, RATE)
    recognizer._transcriber._search = lambda *_: [[Candidate(expected.text, 0.0)]]
    assert recognizer.recognize(sound, RATE) == expected
    recognizer._transcriber._search = lambda *_: [[Candidate("DO " * 30, 0.0)]]
    words = recognizer.recognize(sound, RATE).words
    assert len(words) == 30 and all(a.end <= b.start < b.end <= 1.5 for a, b in pairwise(words))
