import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding.candidates import Weights
from asr_core.decoding.hotwords import NO_MATCH, Hotwords
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.errors import Refused
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel
from asr_core.tokenizer import TextConfig, Tokenizer
from tests.exhaustive import SENTENCES, small_tokenizer

TOKENIZERS = [small_tokenizer("char"), small_tokenizer("bpe")]
WORDS = st.sampled_from(["A", "B", "AB", "BA"])


def bonus(hotwords, tokens):
    match = NO_MATCH
    for token in tokens:
        match = hotwords.advance(match, token)
    return hotwords.bonus(match)


@given(
    st.lists(st.lists(WORDS, min_size=1, max_size=3), min_size=1, max_size=4),
    st.lists(WORDS, max_size=9),
    st.sampled_from(TOKENIZERS),
)
def test_each_word_earns_the_letters_of_the_longest_phrase_that_it_ends(phrases, words, tokenizer):
    ending = [[x for x in phrases if words[:n][-len(x) :] == x] for n in range(1, len(words) + 1)]
    letters = sum(max((len("".join(x)) for x in some), default=0) for some in ending)
    hotwords = Hotwords(map(" ".join, phrases), tokenizer, 0.5)
    assert bonus(hotwords, tokenizer.encode(" ".join(words))) == 0.5 * letters


def test_a_phrase_is_found_inside_text_without_spaces():
    tokenizer = Tokenizer.of_symbols([*"北京大学在", "京大"])
    hotwords = Hotwords(["北京"], tokenizer, 1.0)
    assert [bonus(hotwords, tokenizer.encode(x)) for x in ("在北京大学", "在京北")] == [2, 0]


@pytest.mark.parametrize("lexicon", [None, ["A", "AB", "B"]])
def test_a_narrow_search_finds_a_hotword_that_neither_model_nor_lexicon_has(lexicon):
    tokenizer, ngram = TOKENIZERS[0], estimate(map(str.split, SENTENCES), 2)
    logits = 20 * torch.eye(6)[[x for token in tokenizer.encode("BBAB") for x in (token, 0)]]
    logits[2:5, 0] = 22  # the first two letters are more likely not there

    def best(phrases):
        hotwords = Hotwords(phrases, tokenizer, 2.0)
        words = WordModel(ngram, lexicon, TextConfig(), added=hotwords.words)
        search = PrefixBeamSearch(tokenizer, words, 3, hotwords)
        return next(search(logits.log_softmax(-1)[None], [10], Weights()))[0].text

    assert [best(x) for x in ([], ["BBAB"], ["BBABA"])] == ["AB", "BBAB", "AB"]


def test_hotwords_that_cannot_be_spelt_are_named(caplog):
    assert Hotwords(["AB", "AXE"], TOKENIZERS[0], 1.0).words == {"AB"} and "AXE" in caplog.text
    with pytest.raises(Refused, match="cannot spell 1 hotwords, such as AXE"):
        Hotwords(["AXE"], TOKENIZERS[0], 1.0)
