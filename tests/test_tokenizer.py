import pytest

from asr_core.errors import Refused, Stopped
from asr_core.tokenizer import FIRST_PIECE, UNKNOWN, TextConfig, Tokenizer, TokenizerConfig

TEXTS = ["THE CAT SAT", "ON THE MAT", "ÉTÉ 日本 IT'S"]


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
def test_too_little_text_gives_a_smaller_vocabulary_that_round_trips(kind):
    tokenizer = Tokenizer.train(TEXTS, TokenizerConfig(kind, 5000))
    assert len(tokenizer) < 100
    assert tokenizer.pieces[:FIRST_PIECE] == ["<blk>", "<sos/eos>", "<unk>"]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    assert UNKNOWN in tokenizer.encode("Q")
    assert tokenizer.model == Tokenizer.train(TEXTS, TokenizerConfig(kind, 5000)).model


@pytest.mark.parametrize(("texts", "size"), [(TEXTS, 5), (["", ""], 100)])
def test_an_impossible_vocabulary_is_refused(texts, size):
    with pytest.raises(Refused, match=r"tokenizer\.vocab_size"):
        Tokenizer.train(texts, TokenizerConfig("unigram", size))


@pytest.mark.parametrize("error", [Stopped("SIGTERM"), MemoryError(), OSError("no storage")])
@pytest.mark.parametrize("count", [0, 2])
def test_what_interrupts_the_reading_of_the_texts_is_not_blamed_on_them(error, count):
    def texts():
        yield from TEXTS[:count]
        raise error

    with pytest.raises(type(error)) as raised:
        Tokenizer.train(texts(), TokenizerConfig("char"))
    assert raised.value is error


def test_text_is_composed_cased_and_spaced():
    assert TextConfig("upper").normalize(" e\u0301te\u0301\t\u00a0x ") == "ÉTÉ X"
    assert TextConfig("keep").normalize("aB  c") == "aB c"


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        (
            {"punctuation": "remove"},
            "\u201cDon\u2019t,\u201d 'she' said\u2014twice?",
            "DON'T SHE SAID TWICE",
        ),
        ({"punctuation": "remove", "case": "lower"}, "Stra\xadße: «E\u0301té»", "straße été"),
        ({"punctuation": "remove"}, "नमस्ते। 你好\u3002", "नमस्ते 你好"),
        ({"remove": r"\[.*?\]", "punctuation": "remove"}, "a [door slams]b", "A B"),
        ({"unicode": "NFKC", "case": "keep"}, "\ufb01ne \uff21\xa01", "fine A 1"),
    ],
)
def test_normalisation_follows_its_settings(options, text, expected):
    config = TextConfig(**options)
    assert config.normalize(text) == expected == config.normalize(expected)


def test_a_tokenizer_of_given_symbols_keeps_their_order_and_has_no_leading_space():
    tokenizer = Tokenizer.from_symbols(["</s>", "\u2581", "B", "A", "CH"])
    assert tokenizer.encode("AB CHA?") == [6, 5, 4, 7, 6, 2]
    assert tokenizer.decode([4, 6, 3, 4, 4, 7, 4]) == "A CH"


@pytest.mark.parametrize("kind", ["char", "unigram", "bpe"])
def test_a_kept_marker_that_is_spelt_like_the_unknown_piece_is_learnt(kind):
    tokenizer = Tokenizer.train(["go <unk>"], TokenizerConfig(kind=kind))
    tokens = tokenizer.encode("go <unk>")
    assert UNKNOWN not in tokens and tokenizer.decode(tokens) == "go <unk>"
