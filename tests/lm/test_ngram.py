import bz2
import gzip
import lzma
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.errors import Refused
from asr_core.lm.arpa import read_arpa, write_arpa
from asr_core.lm.kneser_ney import estimate
from tests.exhaustive import sentence_log_prob
from tests.speech import SPEECH, needs_speech

TEXTS = st.lists(st.lists(st.sampled_from("ABCDE"), max_size=7), min_size=1, max_size=60)
ARPA = """A note, with \\data\\ in it.
\\data\\
ngram 1=4
ngram  2 = 2

\\1-grams:
-0.5 B -0.25
-1\t</s>
-99\t<s>\t-0.125
-2 A

\\2-grams:
-0.75 B A
-0.0625 <s> B

\\end\\
"""


@given(TEXTS, st.integers(1, 4), st.lists(st.integers(2, 7), max_size=3))
def test_every_history_gives_a_distribution(text, order, words):
    model = estimate(text, order, "ABCDE")
    history = model.advance((), 0)
    for word in words:
        history = model.advance(history, word)
    total = sum(math.exp(model.log_prob(history, word)) for word in range(1, 8))
    assert total == pytest.approx(1, abs=1e-5)


def test_a_bigram_matches_kneser_ney_worked_by_hand():
    model = estimate([["A", "B"], ["A", "B"], ["B"]], 2)
    a = model.words.index("A")
    b = model.words.index("B")
    # Words before A, B and </s>: 1, 2 and 1. The discounts of 0.5 and 1 free 2 of those 4.
    unigram_a = 0.5 / 4 + 0.5 / 4
    unigram_b = 1 / 4 + 0.5 / 4
    assert math.exp(model.log_prob((), b)) == pytest.approx(unigram_b)
    assert math.exp(model.log_prob((a,), b)) == pytest.approx(1 / 2 + unigram_b / 2)
    assert math.exp(model.log_prob((a,), a)) == pytest.approx(unigram_a / 2)


@given(TEXTS, st.integers(1, 4))
def test_a_model_survives_the_arpa_format(tmp_path_factory, text, order):
    model = estimate(text, order)
    path = tmp_path_factory.getbasetemp() / "lm.arpa"
    write_arpa(model, path)
    for words in (text[0], ["E", "X", "A", "A"]):
        expected = sentence_log_prob(model, words)
        assert sentence_log_prob(read_arpa(path), words) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_an_arpa_file_backs_off_as_the_format_says(tmp_path, pack):
    (tmp_path / "lm").write_bytes(pack(ARPA.encode()))
    model = read_arpa(tmp_path / "lm")
    expected = {"B A": -0.0625 - 0.75 - 1, "A B": -0.125 - 2 - 0.5 - 0.25 - 1, "X": -0.125 - 2 - 1}
    for text, log10 in expected.items():
        assert sentence_log_prob(model, text.split()) == pytest.approx(log10 * math.log(10))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\end\\", "", "cut short"),
        ("\n\\data\\", "", "not an ARPA model"),
        ("-0.75 B A\n", "", "has 1 2-grams, and its header says 2"),
        ("-0.75 B A", "-0.75 B", "lm:13 must hold"),
        ("-0.75 B A", "nan B A", "lm:13 must hold"),
        ("-0.75 B A", "-0.75 B Z", "lm:13 has the word Z"),
        ("-0.75 B A", "-0.75 <s> B", '"<s> B" twice'),
        ("</s>", "C", "lacks <s> or </s>"),
        ("A note", "mmap lm \0", "KenLM's or SRILM's binary format"),
    ],
)
def test_a_faulty_arpa_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "lm").write_text(ARPA.replace(old, new))
    with pytest.raises(Refused, match=message):
        read_arpa(tmp_path / "lm")


def arpa_text(entries):
    """`entries` has the log probability and the back-off weight of each n-gram."""
    orders = range(1, 1 + max(map(len, entries)))
    levels = [[each for each in entries if len(each) == order] for order in orders]
    lines = ["\\data\\", *(f"ngram {n}={len(level)}" for n, level in enumerate(levels, 1))]
    for order, level in enumerate(levels, 1):
        lines.append(f"\\{order}-grams:")
        lines += ("{1}\t{0}\t{2}".format(" ".join(each), *entries[each]) for each in level)
    return "\n".join([*lines, "\\end\\", ""])


def test_a_pruned_model_may_lack_the_first_words_of_an_ngram(tmp_path):
    entries = {("</s>",): (-1, 0), ("<s>",): (-99, -0.3), ("ENTER",): (-0.6, -0.3)}
    entries |= {("EIGHT",): (-0.8, -0.3), ("<s>", "ENTER"): (-0.2, -0.2)}
    entries |= {("EIGHT", "</s>"): (-0.3, 0), ("ENTER", "EIGHT", "</s>"): (-0.1, 0)}
    (tmp_path / "lm").write_text(arpa_text(entries))
    model = read_arpa(tmp_path / "lm")
    enter, eight, end = map(model.words.index, ("ENTER", "EIGHT", "</s>"))
    assert model.log_prob((enter,), eight) == pytest.approx(-1.1 * math.log(10))
    assert model.log_prob((enter, eight), end) == pytest.approx(-0.1 * math.log(10))


@given(st.integers(0, 1000))
def test_whatever_has_been_pruned_the_scores_are_those_of_backing_off(tmp_path_factory, seed):
    draw = random.Random(seed)
    words = ["<s>", "</s>", "A", "B", "C"]
    ngrams = [(word,) for word in words]
    ngrams += (tuple(draw.choices(words, k=draw.randint(2, 5))) for _ in range(draw.randint(1, 40)))
    entries = {each: (-draw.random(), -draw.random()) for each in ngrams}
    (path := tmp_path_factory.getbasetemp() / "pruned.arpa").write_text(arpa_text(entries))
    model = read_arpa(path)

    def expected(ngram):
        if ngram in entries:
            return entries[ngram][0]
        return entries.get(ngram[:-1], (0, 0))[1] + expected(ngram[1:])

    for ngram in [*ngrams, *((*each[:-1], "A") for each in ngrams), *(x[:2] for x in ngrams)]:
        *history, word = map(model.words.index, ngram)
        found = model.log_prob(tuple(history), word) / math.log(10)
        assert found == pytest.approx(expected(ngram), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "log10"),
    [
        ({"ngram  2 = 2\n": "ngram 2=2\nngram 3=0\n"}, -2),  # SRILM's, after pruning
        ({"ngram 1=4": "ngram 1=5", "-0.5 B": "-3 <UNK>\n-0.5 B"}, -3),  # Kaldi's
        ({"ngram 1=4": "ngram 1=6", "-0.5 B": "-3 <UNK>\n-4 <unk>\n-0.5 B"}, -4),  # and KenLM's
        ({"ngram 1=4": "ngram 1=6", "-2 A": "-2 A\n-1 \u3000\n-inf -pau-"}, -99),
    ],
)
def test_the_habits_of_each_tool(tmp_path, changes, log10):
    text = ARPA
    for old, new in changes.items():
        text = text.replace(old, new)
    (tmp_path / "lm").write_text(text, encoding="utf-8")
    model = read_arpa(tmp_path / "lm")
    assert model.log_prob((), 2) == pytest.approx(log10 * math.log(10))
    assert sentence_log_prob(model, ["B", "A"]) == pytest.approx(-1.8125 * math.log(10))


@needs_speech
def test_an4s_own_model_is_read():
    model = read_arpa(SPEECH / "an4/etc/an4.lm")
    assert len(model.words) == 107
    assert sentence_log_prob(model, ["YES"]) == pytest.approx(2 * -2.0253 * math.log(10))
