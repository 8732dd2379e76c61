"""Markers go, and what is spoken stays."""

import json

import pytest

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.lm.words import read_word_list
from asr_core.text import TextConfig, markers
from asr_core.tokenizer import Tokenizer, TokenizerConfig
from tests.corpora.support import table_of
from tests.support import asr

BARE = TextConfig("lower", punctuation="remove")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("[noise] go (laughs) <unk>", "go"),
        ("go[a door [slams]]on <beep rising> {breath} *Coughs*", "go on"),
        ('<font color="#fff"><b>G</b>o</font><br/>on, R&amp;D&nbsp;&lt;unk&gt;', "go on r&d"),
        ("(toux)", ""),
        ("(3 seconds of rain)", ""),
        ("Hang up. (a low tone follows)", "hang up"),
        ("(Rires) bonjour (soupir)", "bonjour"),
        ("so (clears throat) we left", "so we left"),
        ("はい【拍手】どうぞ\uff08笑\uff09", "はい どうぞ"),
        # These are speech.
        ("we left (it was getting late) at six", "we left it was getting late at six"),
        ("we left (as we had said)", "we left as we had said"),
        ("(He said so.)", "he said so"),
        ("the European Space Agency (ESA)", "the european space agency esa"),
        ("last year (2019)", "last year 2019"),
        ("the file(s) ((maybe))", "the file s maybe"),
        ("a < 5 or b > 6", "a < 5 or b > 6"),
    ],
)
def test_markers_go_and_speech_in_parentheses_stays(written, spoken):
    assert BARE.normalize(written) == spoken


@pytest.mark.parametrize(
    "text",
    ["50% of r&d at -5 and 1/2 #1", "sur # ou *", "a@b + €3 = -$4", "5 - 3 = 2", "是-5度 3\uff05"],
)
def test_spoken_signs_stay(text):
    assert BARE.normalize(f"{text}.") == text


def test_other_dashes_and_strokes_go():
    assert BARE.normalize("- covid-19, 10-20, 5%-6% and/or") == "covid 19 10 20 5% 6% and or"


def test_a_marker_leaves_no_space_before_punctuation_that_is_kept():
    assert TextConfig("keep").normalize("Go [noise], on (laughs).") == "Go, on."


def test_removing_markers_takes_recurring_tags_and_spares_those_to_keep():
    text = "un (bruit de fond) <unk> deux [noise], trois"
    assert markers.remove(text).split() == ["un", "(bruit", "de", "fond)", "deux,", "trois"]
    without = markers.remove(text, {"bruit de fond"}, keep=["<unk>"])
    assert without.split() == ["un", "<unk>", "deux,", "trois"]


def test_kept_markers_stay_whole_and_can_be_learnt():
    rules = TextConfig("lower", punctuation="remove", markers="keep")
    text = rules.normalize("[Door-bell] <i>go</i>, (laughs) <unk> on (as we had said)")
    assert text == "[door-bell] go (laughs) <unk> on as we had said"
    assert rules.normalize(text) == text
    tokenizer = Tokenizer.train([text.upper()], TokenizerConfig(kind="char"))
    assert tokenizer.decode(tokenizer.encode(text.upper())) == text.upper()


def test_a_tag_within_a_sentence_is_a_marker_if_other_sentences_have_it(tmp_path):
    texts = ["un (bruit de fond) deux", "trois (Bruit de fond) un", *["un (ou deux) mots"] * 2]
    table = table_of(tmp_path, *({"path": f"{n}.wav", "text": x} for n, x in enumerate(texts)))
    found = [each.text for each in read_corpus([table], BARE, ReadOptions())]
    assert found == ["un deux", "trois un", "un ou deux mots", "un ou deux mots"]


def test_a_lexicon_has_the_words_of_the_transcripts(tmp_path):
    (tmp_path / "words").write_text("R&D\n(laughs)\n[noise]\n<unk>\ngo(2)\n")
    assert read_word_list(tmp_path / "words", BARE) == {"r&d", "go"}


def test_an_unknown_piece_in_a_hypothesis_is_still_an_error(tmp_path):
    (tmp_path / "ref").write_text("u GO ON\n")
    (tmp_path / "hyp").write_text("u GO <unk> ON\n")
    assert json.loads(asr("score", tmp_path / "ref", tmp_path / "hyp", "--json"))["wer"] == 50
