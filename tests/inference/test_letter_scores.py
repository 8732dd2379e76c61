"""Alignment and the audit by a transducer's transcript, which is spelt out over the frames."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.corpora.utterance import Utterance
from asr_core.decoding.forced import greedy_tokens
from asr_core.inference.align import align, read_transcript
from asr_core.inference.align.audit import Auditor
from asr_core.inference.align.scorers import LetterScorer
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.offline.batched_runner import WindowOutput
from asr_core.inference.windows import Window
from asr_core.inference.words import Word
from asr_core.text import TextConfig

PIECES = SimpleNamespace(surfaces=["", "▁The", "▁a", "B", *"cdfgiklmnoprsuvwy',.?"])
SCORER = LetterScorer(None, PIECES, TextConfig(case="keep"), None)
RATE = 100


def timeline_of(words, start, end):
    window = Window(start * RATE, end * RATE, start * RATE, np.zeros((end - start) * RATE), RATE)
    return Timeline.of([WindowOutput(window, SCORER.spell_out(words, window))])


def spoken(text, start):
    """Each word takes 0.4 s."""
    times = start + 0.4 * np.arange(99)
    return [Word(word, x, x + 0.4, 0.9) for word, x in zip(text.split(), times, strict=False)]


WORDS = st.builds(
    lambda text, start, seconds: Word(text, start, start + seconds, 0.5),
    st.text("aaB.", min_size=1, max_size=30),
    st.floats(1.9, 3.1),
    st.floats(0, 0.5),
)


@given(st.lists(WORDS, max_size=8))
def test_the_frames_spell_the_words_however_they_crowd(words):
    words.sort(key=lambda word: word.start)
    timeline = timeline_of(words, 2, 3)
    heard = SCORER.tokenizer.decode(greedy_tokens(timeline.scores)[0].tolist())
    assert heard.split() == " ".join(x.text for x in words).lower().replace(".", " ").split()
    assert (timeline.starts[0], timeline.ends[-1]) == (2, 3)


def test_lines_are_placed_whatever_their_case_punctuation_and_spaces():
    words = spoken("The moon, everyone?", 11) + spoken("Bells fall down.", 14)
    words += spoken("Cold rain came.", 17)
    text = ["ANN: the Moon... every one", "Nobody said this", "bells fell down", "COLD RAIN CAME!"]
    lines = align(timeline_of(words, 10, 20), read_transcript(text), SCORER.text_encoder)
    assert [row.problem for row in lines.rows()] == [None, "missing", "doubtful", None]
    assert [*lines[0][:2], *lines[3][:2]] == pytest.approx([10.65, 12.55, 16.65, 18.55], abs=0.03)
    assert [word.text for word in lines[3].words] == ["cold", "rain", "came"]
    assert [word.start for word in lines[3].words] == pytest.approx([17, 17.4, 17.8], abs=0.01)
    assert [word.confidence for word in lines[3].words] == [0.9] * 3


@pytest.mark.parametrize(
    ("text", "misfit"),
    [("the moon is full", 0), ("The moon isfull!", 0), ("the moon is dull", 0.7), ("", 9.2)],
)
def test_the_misfit_counts_the_letters_that_differ(text, misfit):
    timeline = timeline_of(spoken("The moon is full.", 0.5), 0, 3)
    finding = Auditor(SCORER)._score(Utterance("a", None, text), timeline)
    assert finding.heard == "the moon is full"
    assert finding.misfit == pytest.approx(misfit, abs=0.05)
