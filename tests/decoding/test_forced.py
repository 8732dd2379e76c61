import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding import forced, spool
from asr_core.decoding.band import find_band
from asr_core.decoding.forced import DeviationCosts, Scores, force_align
from tests.exhaustive import alignments_by_transcript, random_log_probs


def scores_of(log_probs):
    return Scores.from_batch(log_probs[None], [len(log_probs)])


def scores_for(tokens, random=None, errors=0.0):
    """A model that says each token for a frame, and then two blanks."""
    tokens = np.array(tokens)
    emitted = tokens.copy()
    if errors:
        emitted = np.where(
            random.random(len(emitted)) < errors, random.integers(3, 30, len(emitted)), emitted
        )
    logits = torch.zeros(3 * len(emitted), 30)
    logits[:, 0] = 12 * (torch.arange(len(logits)) % 3 > 0)
    logits[3 * np.arange(len(emitted)), tokens] = 9
    logits[3 * np.arange(len(emitted)), emitted] = 12
    return scores_of(logits.log_softmax(-1))


def lines_of(random, count):
    return [random.integers(3, 30, random.integers(15, 40)).tolist() for _ in range(count)]


def first_frames(path, lines):
    return path.frames[np.cumsum([0, *map(len, lines[:-1])]), 0].tolist()


@given(st.integers(0, 1000), st.integers(1, 5), st.lists(st.integers(3, 5), max_size=4))
def test_the_path_is_the_best_of_all_that_spell_the_text(seed, frames, tokens):
    log_probs = random_log_probs(seed, frames, 6)
    possible = alignments_by_transcript(log_probs, [0, 3, 4, 5]).get(tuple(tokens))
    path = force_align(scores_of(log_probs), [tokens] if tokens else [])
    assert (path is None) == (possible is None)
    if path:
        spelt = np.zeros(frames, int)
        for token, (first, end) in zip(tokens, path.frames, strict=True):
            spelt[first:end] = token
        assert [x for x, _ in itertools.groupby(spelt) if x] == tokens
        assert path.log_probs == pytest.approx(log_probs[range(frames), spelt].numpy(), abs=1e-5)
        assert path.log_probs.sum() == pytest.approx(possible.max().item(), abs=1e-4)


def test_the_unknown_token_stands_for_any_speech():
    path = force_align(scores_for([5, 6, 7, 8, 9]), [[5, 2, 9]])
    assert path.frames.tolist() == [[0, 1], [3, 10], [12, 13]]


@pytest.mark.parametrize("seed", range(3))
def test_lines_are_found_among_other_speech_and_unspoken_passages(seed):
    random = np.random.default_rng(seed)
    text = []
    speech = []
    expected = []
    # The long ones are far more than the band is wide.
    passages = (
        "other 60, both 20, unspoken 70, both 9, other 1, unspoken 1, both 20, other 70, both 3"
    )
    for kind, count in map(str.split, f"{passages}, unspoken 40".split(", ")):
        for line in lines_of(random, int(count)):
            if kind != "other":
                text.append(line)
                expected.append(3 * len(speech) if kind == "both" else -1)
            speech += [] if kind == "unspoken" else line
    path = force_align(scores_for(speech, random, errors=0.15), text, DeviationCosts())
    assert first_frames(path, text) == expected


def test_a_text_that_repeats_itself_is_followed_in_order():
    random = np.random.default_rng(0)
    text = lines_of(random, 3) * 50
    path = force_align(scores_for(np.concatenate(text), random, errors=0.1), text, DeviationCosts())
    assert first_frames(path, text) == (3 * np.cumsum([0, *map(len, text[:-1])])).tolist()


@pytest.mark.parametrize("spoken", [1, 40, 3000])
def test_a_text_that_has_nothing_to_do_with_the_audio_still_has_a_path(spoken):
    random = np.random.default_rng(0)
    text = random.integers(3, 30, (20, forced.MAX_SKIPPABLE_LINE_TOKENS)).tolist()
    assert (
        force_align(scores_for(random.integers(3, 30, spoken)), text, DeviationCosts()).frames == -1
    ).all()


@pytest.mark.parametrize("is_related", [True, False])
def test_the_band_grows_in_proportion_to_the_length(is_related):
    def area(tokens):
        text, other = np.random.default_rng(0).integers(3, 30, (2, tokens))
        band = find_band(text if is_related else other, 3 * np.arange(tokens), text, 3 * tokens)
        assert (np.diff(band.low) >= 0).all() and (np.diff(band.high) >= 0).all()
        return (band.high - band.low).sum()

    assert area(50_000) < 11.5 * area(5000)


def test_the_path_is_the_same_in_whatever_parts_the_frames_come(monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 100)
    random = np.random.default_rng(0)
    text = lines_of(random, 40)
    (whole,) = scores_for(np.concatenate(text[::2]), random, errors=0.1)
    parts = spool.Spool()
    cuts = np.sort(random.choice(len(whole.tokens), 9, replace=False))
    for part in zip(*(np.split(column, cuts) for column in whole), strict=True):
        parts.append(Scores(*part))
    looseness = DeviationCosts(pauses=cuts.tolist())
    expected = force_align([whole], text, looseness)
    assert all(map(np.array_equal, force_align(parts, text, looseness), expected))
    assert [first >= 0 for first in first_frames(expected, text)] == [True, False] * 20


def test_an_optional_line_is_taken_only_if_it_is_heard():
    lines = [[5, 6, 7], [8, 9], [5, 6, 7], [10, 11]]
    scores = scores_for([5, 6, 7, 8, 9, 5, 6, 12, 10, 11])
    assert first_frames(force_align(scores, lines, DeviationCosts(unspoken=9)), lines) == [
        0,
        9,
        15,
        24,
    ]
    path = force_align(scores, lines, DeviationCosts(unspoken=9, optional=[0, 2]))
    assert first_frames(path, lines) == [0, 9, -1, 24]
