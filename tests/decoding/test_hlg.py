import pytest
import torch

pytest.importorskip("k2")

from asr_core.decoding.candidates import Weights, best_text
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.hlg import GraphSearch
from asr_core.lattices.graph import compile_graph
from asr_core.layers import Encoding
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel, spell
from asr_core.tokenizer import TextConfig
from tests.exhaustive import (
    SENTENCES,
    alignments_by_transcript,
    random_log_probs,
    sentence_log_prob,
    small_tokenizer,
)

WORDS = ["A", "AB", "B", "BB", "AA"]  # the language model lacks AA, and has BA as well


def encoding(log_probs, lengths):
    return Encoding(log_probs, torch.tensor(lengths), log_probs)


def graph_search(tokenizer, order):
    ngram = estimate(map(str.split, SENTENCES), order)
    lexicon = spell(WORDS, tokenizer, "a test")
    graph = compile_graph(WordModel(ngram, lexicon, TextConfig()), lexicon, tokenizer)
    config = DecodeConfig(search_beam=100, lattice_beam=100)
    return ngram, GraphSearch(graph, list(lexicon), config, torch.device("cpu"))


@pytest.mark.parametrize(("kind", "order"), [("char", 1), ("char", 2), ("bpe", 2)])
def test_the_graph_finds_the_best_of_all_paths_under_each_weights(kind, order):
    tokenizer = small_tokenizer(kind)
    lengths = [5, 6, 0, 4, 6, 6]
    ngram, search = graph_search(tokenizer, order)
    log_probs = random_log_probs(order, 6, 6, len(tokenizer))
    grid = [Weights(0.5, 0), Weights(2, 1), Weights(0.1, 4)]
    found = search(encoding(log_probs, lengths), grid)
    assert found[2] == []
    for row in (0, 1, 3, 4, 5):
        paths = alignments_by_transcript(
            log_probs[row, : lengths[row]], [0, *range(3, len(tokenizer))]
        )
        texts = {
            tokenizer.decode(t): t
            for t in paths
            if tokenizer.encode(tokenizer.decode(t)) == list(t)
        }
        for weights in grid:
            totals = {
                text: paths[tokens].max().item()
                + weights.lm_weight * sentence_log_prob(ngram, text.split())
                + weights.word_bonus * len(text.split())
                for text, tokens in texts.items()
                if set(text.split()) <= set(WORDS)
            }
            best = max(totals, key=totals.get)
            assert best_text(found[row], weights) == best
            assert max(x.total(weights) for x in found[row]) == pytest.approx(
                totals[best], abs=1e-4
            )


@pytest.mark.parametrize("text", [*SENTENCES[:4], "BB AB A AA B"])
def test_a_trigram_graph_scores_a_sentence_as_the_model_does(text):
    tokenizer = small_tokenizer()
    ngram, search = graph_search(tokenizer, 3)
    path = [each for token in tokenizer.encode(text) for each in (token, 0)]
    log_probs = (30 * torch.eye(len(tokenizer))[path]).log_softmax(-1)[None]
    ((found,),) = search(encoding(log_probs, [len(path)]), [Weights()])
    assert (found.text, found.words) == (text, len(text.split()))
    assert found.lm == pytest.approx(sentence_log_prob(ngram, text.split()), abs=1e-4)
