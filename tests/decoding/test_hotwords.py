import itertools
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding.candidates import Weights
from asr_core.decoding.config import MAX_BEAM, DecodeConfig
from asr_core.decoding.hotword_list import MAX_PHRASE_LENGTH, Phrase, read_hotwords
from asr_core.decoding.hotwords import NO_MATCH, Hotwords
from asr_core.decoding.prefix_beam import PrefixBeamSearch
from asr_core.errors import Refused
from asr_core.inference import Recognizer
from asr_core.lm.kneser_ney import estimate
from asr_core.lm.words import WordModel
from asr_core.tokenizer import TextConfig, Tokenizer
from tests.exhaustive import SENTENCES, small_tokenizer
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import asr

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
    tokenizer = Tokenizer.from_symbols([*"北京大学在", "京大"])
    hotwords = Hotwords(["北京"], tokenizer, 1.0)
    assert [bonus(hotwords, tokenizer.encode(x)) for x in ("在北京大学", "在京北")] == [2, 0]


@pytest.mark.parametrize("lexicon", [None, ["A", "AB", "B"]])
def test_a_narrow_search_finds_a_hotword_that_neither_model_nor_lexicon_has(lexicon):
    tokenizer = TOKENIZERS[0]
    ngram = estimate(map(str.split, SENTENCES), 2)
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


@pytest.mark.parametrize(
    "content",
    [
        "New York\nRubout\n",
        "\ufeffNew York \r\n\r\n  Rubout",
        "New York, Rubout,",
        "New York;Rubout\nRubout",
        "New\xa0York\tRubout",
        "New York | Rubout",
        "New York / Rubout",
        "New York\u3001Rubout\uff0c",
        '"New York","Rubout"\n"",""',
        '["New York", "Rubout"]',
        "[\n  'New York',\n  'Rubout'\n]",
        "# Places, and keys\nNew York  # a city, too\n// keys\nRubout",
        "- New York\n2. Rubout",
        "sep=;\nHotwords;;\nNew York;;\nRubout;;",
        "\u2581New \u2581Y ork\n\u2581Rub out",
    ],
)
def test_a_list_is_read_however_it_is_written(tmp_path, content):
    expected = [Phrase("New York"), Phrase("Rubout")]
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "list").write_bytes(content.encode(encoding))
        assert read_hotwords(tmp_path / "list") == expected
    assert read_hotwords([content.lstrip("\ufeff")]) == expected


@pytest.mark.parametrize(
    "line",
    [
        "GO ON :2.5",
        "GO ON:2.5",
        "GO ON : 2,5",
        "GO ON\t:2.5",
        "GO ON\t2.5",
        "GO ON;2,5",
        '"GO ON :2.5"',
        '"GO ON","2.5"',
        '{"GO ON": 2.5}',
        "GO ON :2.5 #0.35 @GO_ON",
    ],
)
def test_a_score_is_read_with_its_phrase(line):
    assert read_hotwords([line, "STOP"]) == [Phrase("GO ON", 2.5), Phrase("STOP")]


@pytest.mark.parametrize(
    "content",
    [
        'phrase,score\n"GO, ON",2.5\nSTOP,',
        "My list\n\nid;Weight;Hotword;note\n1;2,5;GO, ON;often\n2;;STOP;seldom",
        "score\tphrase\n\uff12\uff0e\uff15\tGO, ON\n\tSTOP",
        "```\n| phrase | score |\n|---|---|\n| GO, ON | 2.5 |\n| STOP | |\n```",
    ],
)
def test_a_table_is_read_by_its_header(tmp_path, content):
    (tmp_path / "table").write_text(content, encoding="utf-8")
    assert read_hotwords(tmp_path / "table") == [Phrase("GO, ON", 2.5), Phrase("STOP")]


def test_signs_within_a_phrase_separate_nothing():
    phrases = ["1,000 Islands", "AC/DC", "C# major", "John 3:16", "Apollo 11", "rock 'n' roll"]
    found = read_hotwords([", ".join([*phrases, '"Smith, John #2"'])])
    assert found == [Phrase(text) for text in [*phrases, "Smith, John #2"]]


@pytest.mark.parametrize(
    "line", ["GO :high", "GO :-1", "GO :nan", "GO :1e9", ":2", "GO :2 ON", "GO " * 100]
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "list").write_text(f"STOP\n{line}\n")
    with pytest.raises(Refused, match="list:2 has"):
        read_hotwords(tmp_path / "list")


def test_an_endless_list_is_refused_before_the_model_is_looked_for():
    with pytest.raises(Refused, match=r"hotwords\[100000\] .* limit of 100,000"):
        Recognizer("/no/model", hotwords=(f"word{number}" for number in itertools.count()))


def test_memory_is_linear_in_the_length_of_the_phrases():
    def peak(length):
        starts = map("".join, itertools.product("AB", repeat=9))
        phrases = [start.ljust(length, "A") for start in starts]
        tracemalloc.start()
        Hotwords(phrases, TOKENIZERS[0], 1.0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(MAX_PHRASE_LENGTH) < 4 * peak(MAX_PHRASE_LENGTH // 4)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_score_counts_for_each_token_of_its_own_phrase(tokenizer):
    hotwords = Hotwords(["ABAB", "BA"], tokenizer, 0.5, {"ABAB": 3.0})
    tokens = [piece for piece in tokenizer.split("ABAB") if piece != "\u2581"]
    assert bonus(hotwords, tokenizer.encode("ABAB")) == pytest.approx(3.0 * len(tokens))
    assert bonus(hotwords, tokenizer.encode("BA")) == 1.0


def test_the_scores_of_a_list_reach_the_search(tmp_path):
    folder = write_wav2vec2(tmp_path)
    noise = 0.1 * torch.randn(8000, generator=torch.Generator().manual_seed(0)).numpy()

    def words(hotwords):
        recognizer = Recognizer(folder, hotwords=[hotwords], hotword_weight=0)
        return set(recognizer.transcribe(noise, 16_000).split()) & {"FOAM", "DIM"}

    assert words("foam, dim") == set()
    assert words("foam :10, dim") == {"FOAM"}
    assert words("foam, dim :10") == {"DIM"}


@pytest.mark.parametrize("beam", [0, 2.5, MAX_BEAM + 1])
def test_a_beam_out_of_range_is_refused_before_the_model_is_looked_for(beam):
    assert DecodeConfig(beam=MAX_BEAM).beam == MAX_BEAM
    with pytest.raises(Refused, match="from 1 to 1000"):
        Recognizer("/no/model", beam=beam)
    assert "from 1 to 1000" in asr("transcribe", "/no/model", "a.wav", "--beam=1000000", expect=2)
