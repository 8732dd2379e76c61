import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.decoding.rescoring import add_attention_scores
from asr_core.layers import AttentionDecoder, Encoding
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel, read_word_list
from asr_core.losses import attention_loss
from asr_core.tokenizer import TextConfig
from tests.exhaustive import (
    SENTENCES,
    alignments_by_transcript,
    random_log_probs,
    sentence_log_prob,
    small_tokenizer,
)

TOKENIZERS = [small_tokenizer("char"), small_tokenizer("bpe")]


def alone(search, log_probs, weights):
    (found,) = search(log_probs[None], [len(log_probs)], weights)
    return found


@given(
    seed=st.integers(0, 1000),
    frames=st.integers(1, 5),
    tokenizer=st.sampled_from(TOKENIZERS),
    order=st.integers(0, 3),
    lexicon=st.sampled_from([None, ["A", "AB", "BB", "BAB"]]),
    weights=st.sampled_from([Weights(0.5, 0), Weights(2, 3), Weights(0, -1)]),
)
def test_a_wide_beam_equals_exhaustive_search(seed, frames, tokenizer, order, lexicon, weights):
    ngram = estimate(map(str.split, SENTENCES), order) if order else None
    log_probs = random_log_probs(seed, frames, len(tokenizer))
    expected = {}
    log_probs[:, 2] = -100  # <unk>
    usable = [0, *range(3, len(tokenizer))]
    for tokens, scores in alignments_by_transcript(log_probs, usable).items():
        words = tokenizer.decode(tokens).split()
        if lexicon is None or set(words) <= set(lexicon):
            lm = sentence_log_prob(ngram, words) if ngram else 0.0
            if ngram and lexicon is None:
                lm -= sum(math.log(30) * (len(w) + 1) for w in words if w not in ngram.words)
            total = scores.logsumexp(0).item() + weights.lm_weight * lm
            expected[tokens] = total + weights.word_bonus * len(words)
    search = PrefixBeamSearch(tokenizer, WordModel(ngram, lexicon, TextConfig()), 10_000)
    found = alone(search, log_probs, weights)
    assert {each.tokens: each.total(weights) for each in found} == pytest.approx(expected)
    assert found[0].total(weights) == pytest.approx(max(expected.values()))


def spoken(tokenizer, text):
    path = [each for token in tokenizer.encode(text) for each in (token, 0)]
    return (20 * torch.eye(len(tokenizer))[path]).log_softmax(-1)


def test_the_sum_over_alignments_beats_the_best_one():
    log_probs = torch.tensor([[0.6, 0, 0, 0, 0.4, 0]] * 2).log()
    search = PrefixBeamSearch(TOKENIZERS[0], WordModel(None, None, TextConfig()), 2)
    found = alone(search, log_probs, Weights())
    assert [(each.tokens, round(math.exp(each.acoustic), 4)) for each in found] == [
        ((4,), 0.64),
        ((), 0.36),
    ]


def test_audio_that_stops_inside_a_word_keeps_the_words_before_it():
    search = PrefixBeamSearch(TOKENIZERS[0], WordModel(None, ["B", "ABBA"], TextConfig()), 1)
    assert alone(search, spoken(TOKENIZERS[0], "B ABBA AB"), Weights())[0].text == "B ABBA"
    assert alone(search, torch.zeros(0, 6), Weights())[0].text == ""


def test_a_model_and_a_dictionary_in_another_case_are_understood(tmp_path):
    ngram = estimate(map(str.split, map(str.lower, SENTENCES)), 2)
    words = WordModel(ngram, None, TextConfig("upper"))
    assert words.score(words.start, "AB")[0] == ngram.log_prob((0,), ngram.words.index("ab"))
    (tmp_path / "dict").write_text(";;; comment\nab  AE B\nab(2)\tEY B\n<unk> SPN\n!SIL SIL\nb\n")
    assert read_word_list(tmp_path / "dict", TextConfig()) == {"AB", "B"}


def test_attention_scores_are_the_decoders_log_likelihoods():
    torch.manual_seed(0)
    decoder = AttentionDecoder(7, 8, heads=2, hidden_dim=8, layers=1, dropout=0).eval()
    hidden = torch.randn(3, 5, 8)
    lengths = torch.tensor([5, 0, 3])
    searched = [[(3, 4, 4, 6), (), (5,)], [()], [(6,), (4, 3)]]
    candidates = [[Candidate("", 0, tokens=row) for row in rows] for rows in searched]
    with torch.no_grad():
        found = add_attention_scores(decoder, Encoding(hidden, lengths, hidden), candidates)
    assert [[each.tokens for each in some] for some in found] == searched
    assert found[1] == candidates[1]
    for number in (0, 2):
        own = hidden[None, number, : lengths[number]]
        for candidate in found[number]:
            tokens = torch.tensor([candidate.tokens], dtype=torch.int64)
            logits = decoder(tokens, Encoding(own, lengths[None, number], own))
            loss = attention_loss(logits, tokens, torch.tensor([tokens.size(1)]), smoothing=0)
            assert candidate.attention == pytest.approx(-loss.item(), abs=1e-5)


def test_a_batch_gives_each_utterance_its_own_candidates_and_a_nan_none():
    search = PrefixBeamSearch(TOKENIZERS[0], WordModel(None, None, TextConfig()), 3)
    log_probs = torch.stack([random_log_probs(n, 6, 6) for n in range(3)])
    lengths = [6, 4, 5]
    log_probs[1, 5] = log_probs[2, 1, 4] = math.nan  # in the padding, and in a frame
    expected = [alone(search, log_probs[n, : lengths[n]], Weights()) for n in (0, 1)]
    assert all(expected) and list(search(log_probs, lengths, Weights())) == [*expected, []]
