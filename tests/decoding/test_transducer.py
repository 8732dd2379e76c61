"""The transducer's searches, against trying every alignment."""

import itertools
from collections import defaultdict

import pytest
import torch

from asr_core import layers
from asr_core.decoding.beam import Beam, select_choices
from asr_core.decoding.candidates import Candidate, Weights
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.prefixes import Prefixes
from asr_core.decoding.rescoring import add_ctc_scores
from asr_core.decoding.transducer import advance, greedy_search
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel
from asr_core.tokenizer import TextConfig
from tests.exhaustive import (
    SENTENCES,
    alignments_by_transcript,
    random_log_probs,
    sentence_log_prob,
    small_tokenizer,
)

TOKENIZER = small_tokenizer()
TOKENS = (0, 3, 4, 5)
WEIGHTS = Weights(0.7, 0.3)
NGRAM = estimate(map(str.split, SENTENCES), 2)


@torch.no_grad()
def random_case(seed, lengths, context=2):
    torch.manual_seed(seed)
    decoder = layers.StatelessDecoder(6, 8, context=context)
    head = layers.Transducer(decoder, layers.Joiner(8, 8, 8, 6)).requires_grad_(False)
    for each in head.joiner.parameters():
        each.normal_(std=0.6)
    head.joiner.output.bias[1:3] = -50
    hidden = torch.randn(len(lengths), max(1, *lengths), 8)
    return head, layers.Encoding(hidden[:, :, :0], torch.tensor(lengths), hidden)


def searched(head, encoding, size, ngram=None, lexicon=None, hotwords=None):
    prefixes = Prefixes(TOKENIZER, WordModel(ngram, lexicon, TextConfig()), hotwords)
    weights = WEIGHTS if ngram else Weights()
    beams = [Beam(prefixes, size, weights, head.decoder.start) for _ in encoding.lengths]
    advance(head, encoding, beams)
    return [beam.candidates() for beam in beams]


def by_transcript(head, hidden):
    """With the decoder as it is trained: on the whole transcript."""
    scores = defaultdict(list)
    frames = head.joiner.from_encoder(hidden)
    for path in itertools.product(TOKENS, repeat=len(hidden)):
        tokens = tuple(filter(None, path))
        predicted = head.predict(head.decoder.contexts(torch.tensor([tokens], dtype=torch.int64)))[
            0
        ]
        rows = [sum(map(bool, path[:time])) for time in range(len(path))]
        log_probs = head.joiner(frames, predicted[rows]).log_softmax(1)
        scores[tokens].append(log_probs[range(len(path)), path].sum())
    return {tokens: float(torch.stack(x).logsumexp(0)) for tokens, x in scores.items()}


@pytest.mark.parametrize("context", [1, 2, 3])
def test_a_wide_beam_sums_every_alignment_and_adds_the_language_model(context):
    head, encoding = random_case(context, [4], context)
    expected = by_transcript(head, encoding.hidden[0])
    (found,) = searched(head, encoding, 500)
    assert {x.tokens: x.acoustic for x in found} == pytest.approx(expected, abs=1e-4)

    lexicon = {"A", "AB", "B"}
    (found,) = searched(head, encoding, 500, NGRAM, lexicon)
    totals = {
        tokens: score + 0.7 * sentence_log_prob(NGRAM, words) + 0.3 * len(words)
        for tokens, score in expected.items()
        if lexicon.issuperset(words := TOKENIZER.decode(tokens).split())
    }
    assert {x.tokens: x.total(WEIGHTS) for x in found} == pytest.approx(totals, abs=1e-4)
    assert found[0].tokens == max(totals, key=totals.get)


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_gives_what_each_gives_alone_and_greedy_is_a_beam_of_one(seed):
    lengths = [17, 0, 30, 1]
    head, encoding = random_case(seed, lengths)
    greedy = greedy_search(head, encoding)
    narrow = searched(head, encoding, 1)
    for row, wide in enumerate(searched(head, encoding, 4)):
        one = encoding._replace(
            hidden=encoding.hidden[row, None], lengths=encoding.lengths[row, None]
        )
        assert [x.tokens for x in wide] == [x.tokens for x in searched(head, one, 4)[0]]
        assert tuple(greedy[row]) == narrow[row][0].tokens
        for each in wide:
            frames = [emission.frame for emission in each.emissions]
            assert frames == sorted(set(frames)) and len(frames) == len(each.tokens)
    assert any(greedy)


def test_a_hotword_earns_its_bonus_and_can_win_in_a_narrow_beam():
    head, encoding = random_case(0, [4])
    expected = by_transcript(head, encoding.hidden[0])
    assert searched(head, encoding, 3)[0][0].text != "BAB"
    (found,) = searched(head, encoding, 500, hotwords=Hotwords(["BAB"], TOKENIZER, 4.0))
    for each in found:
        assert each.acoustic == pytest.approx(
            expected[each.tokens] + 12 * (each.text == "BAB"), abs=1e-4
        )
    assert (
        searched(head, encoding, 3, hotwords=Hotwords(["BAB"], TOKENIZER, 4.0))[0][0].text == "BAB"
    )


def test_ctc_scores_each_candidate_by_all_its_alignments():
    log_probs = random_log_probs(0, 2, 5, 6)
    expected = alignments_by_transcript(log_probs[1, :4], TOKENS)
    texts = [(), (3, 4), (5, 5), (3, 4, 4, 4)]  # the last needs six frames
    candidates = [Candidate("", 0.0, tokens=each) for each in texts]
    encoding = layers.Encoding(log_probs, torch.tensor([0, 4]), log_probs)
    _, (*found, impossible) = add_ctc_scores(encoding, [candidates[:1], candidates])
    assert [x.ctc for x in found] == pytest.approx(
        [float(expected[x].logsumexp(0)) for x in texts[:3]]
    )
    assert impossible.ctc < -1000 and impossible.total(Weights(ctc_weight=0)) == 0


def test_on_ctcs_frames_the_beam_merges_repeats():
    log_probs = random_log_probs(0, 4, 6).index_fill(1, torch.tensor([1, 2]), -50)
    prefixes = Prefixes(TOKENIZER, WordModel(None, None, TextConfig()), None)
    beam = Beam(prefixes, 500, Weights(), merges_repeats=True)
    found = defaultdict(float)
    for choices in select_choices(log_probs, 6):
        beam.advance([choices] * len(beam.hypotheses))
    for each in beam.candidates():
        found[each.tokens] += torch.e**each.acoustic
    expected = alignments_by_transcript(log_probs, TOKENS)
    assert found == pytest.approx({x: float(y.exp().sum()) for x, y in expected.items()})


def test_a_beam_that_is_settled_forgets_even_within_one_endless_word():
    prefixes = Prefixes(TOKENIZER, WordModel(None, None, TextConfig()), None)
    beam = Beam(prefixes, 3, Weights())
    (a, b) = map(TOKENIZER.pieces.index, "AB")
    for frame in range(500):
        beam.advance([[(0, -9.0), (a, -0.1), (b, -3.0)]] * len(beam.hypotheses))
        beam.settle(int(frame > 3))
    (best, *_) = beam.candidates()
    sizes = [len(x.prefix.letters) for x in beam.hypotheses]
    assert best.text == "AAAA" and [x.frame for x in best.emissions] == [496, 497, 498, 499]
    assert sizes == [100] * 3


def test_the_decoder_is_a_grouped_convolution_over_embeddings_with_zeros_before_the_start():
    decoder = layers.StatelessDecoder(6, 8, context=3)
    tokens = torch.tensor([[4, 5, 3, 5]])
    embedded = decoder.embedding(torch.nn.functional.pad(tokens, (1, 0))).mT
    expected = decoder.convolution(torch.nn.functional.pad(embedded, (2, 0))).mT.relu()
    torch.testing.assert_close(decoder(decoder.contexts(tokens)), expected)
