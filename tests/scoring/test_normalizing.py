"""Case, punctuation and Whisper's normalisers in `asr score`."""

import sys

import pytest

from asr_core.scoring.normalizing import Normalizer
from tests.scoring.support import counts, refusal, score, write
from tests.support import asr

WRITTEN = "a Mr. Brown's colour, um, isn't twenty-five dollars [noise]!"
SPOKEN = "a MISTER BROWN'S COLOR IS NOT $25"


def test_nothing_is_normalised_by_default_and_whisper_evens_out_spellings(tmp_path):
    assert score(tmp_path, ref=WRITTEN, hyp=SPOKEN)["correct"] == 0
    figures = score(tmp_path, "--normalizer", "whisper", ref=WRITTEN, hyp=SPOKEN)
    assert counts(figures) == [7, 0, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        "The cause is kinda odd, sorta, I dunno.",
        "Dr. Smith won't pay two hundred and five pounds (really) on the 3rd, uh, at 1,000.50%",
        "ONE FIVE TWO THREE TWO, y'all; she's been to the café",
    ],
)
def test_the_english_rules_are_those_of_transformers(text):
    english = pytest.importorskip("transformers.models.whisper.english_normalizer")
    assert Normalizer(name="whisper")(text) == english.EnglishTextNormalizer({})(text).strip()


def test_punctuation_is_removed_but_for_what_belongs_to_a_word(tmp_path):
    texts = {"ref": "a Well, it's 3.5 - नमस्ते।", "hyp": "a Well its 3.5 नमस्ते"}
    assert counts(score(tmp_path, "--punctuation", "remove", **texts)) == [4, 1, 0, 0]


@pytest.mark.parametrize(
    "options", [("--normalizer", "whisper"), ("--punctuation", "remove", "--case", "lower")]
)
def test_sclites_notation_survives_normalising(tmp_path, options):
    refs = "talk A ann 0.0 3.0 Go { left, / right! } { Um, / Now. } (Please)"
    hyps = "talk A 0.1 0.2 GO\ntalk A 0.5 0.2 RIGHT\ntalk A 0.9 0.2 NOW\n"
    figures = score(tmp_path, *options, "--optional-words", ref_stm=refs, hyp_ctm=hyps)
    assert counts(figures) == [4, 0, 0, 0]


def test_the_words_of_a_ctm_are_normalised_together(tmp_path):
    hyps = "talk A 0.1 0.2 TWENTY\ntalk A 0.5 0.2 FIVE\n"
    figures = score(tmp_path, "--normalizer", "whisper", ref="talk A ann 0.0 3.0 25", hyp=hyps)
    assert counts(figures) == [1, 0, 0, 0]


def test_the_loss_of_combining_marks_is_warned_of(tmp_path):
    options = ("--normalizer", "whisper-basic")
    hindi = score(tmp_path, *options, ref="a किताब", hyp="a कातिब")
    assert hindi["errors"] == 0
    assert "combining marks" in hindi["warnings"]
    french = score(tmp_path, *options, ref="a Cafe\u0301 noir!", hyp="a cafe noir")
    assert french["errors"] == 1
    assert not french["warnings"]


@pytest.mark.parametrize(
    ("options", "named"), [(("--language", "de"), "whisper-basic"), (("--case", "upper"), "--case")]
)
def test_options_that_the_normaliser_would_ignore_are_refused(tmp_path, options, named):
    assert named in refusal(tmp_path, "--normalizer", "whisper", *options, ref="a X", hyp="a X")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "whisper_normalizer.basic", None)
    assert "pip install" in refusal(tmp_path, "--normalizer", "whisper", ref="a X", hyp="a X")


def test_a_manifests_language_gives_the_rules_of_case(tmp_path):
    refs = "path,text,language\na.wav,ISPARTA,tr\nb.wav,ISPARTA,en\n"
    hyps = "a\t\N{LATIN SMALL LETTER DOTLESS I}sparta\nb\tisparta\n"
    assert score(tmp_path, "--case", "lower", ref_csv=refs, hyp=hyps)["errors"] == 0


def test_case_or_punctuation_on_one_side_alone_is_pointed_out(tmp_path):
    paths = write(tmp_path, ref="a Hello, big world.", hyp="a HELLO BIG WORD")
    options = "--case lower --punctuation remove"
    assert options in asr("score", *paths)
    assert "Warning" not in asr("score", *paths, *options.split())


def test_a_manifests_markers_are_no_words_but_an_unknown_word_that_is_heard_is_an_error(tmp_path):
    texts = {
        "ref_csv": "path,text\na.wav,[noise] GO <unk> (laughs)\n",
        "hyp": "a\t[noise] GO <unk>",
    }
    assert counts(score(tmp_path, **texts)) == [1, 0, 0, 1]
    assert counts(score(tmp_path, "--markers", "keep", **texts)) == [4, 0, 1, 0]
