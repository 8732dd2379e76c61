"""sclite's formats: trn, stm and ctm."""

import json

import pytest

from tests.scoring.support import counts, refusal, score
from tests.speech import SPEECH, needs_speech
from tests.support import asr

STM = """;; a comment
call A ann 0.00 2.00 <o,f0,female> ENTER EIGHT
call A ann 2.00 3.00 IGNORE_TIME_SEGMENT_IN_SCORING
call A ann 3.00 5.00 { OK / OKAY } { UH / @ } STOP
call B bo 0.50 2.50 GO ON NOW
"""
CTM = """call A 0.10 0.40 ENTER 0.9
call A 1.70 0.40 EIGHT 0.9
call A 2.20 0.40 NOISE 0.1
call A 3.10 0.40 OKAY 0.9
call A 4.00 0.40 STOP 0.9
call A 7.00 0.40 LATE 0.9
call B 0.60 0.40 SO 0.5
call B 1.10 0.40 ON 0.9
"""


@pytest.mark.parametrize("names", [("ref_trn", "hyp_trn"), ("ref", "hyp")])
def test_trn_has_the_id_at_the_end(tmp_path, names):
    refs = "<s> ENTER EIGHT </s> (a-1)\nSTOP (a-2)\nGO ON NOW (b-1)\nYES PLEASE (b-2)\n (b-3)\n"
    hyps = "SO ON NOW (b-1 -512)\nENTER EIGHT (a-1)\nSTOP (a-2)\nYES PLEASE (b-2)\n(b-3)\n"
    figures = score(tmp_path, **dict(zip(names, (refs, hyps), strict=True)))
    assert figures["wer"] == 12.5 and counts(figures) == [8, 1, 0, 0] and not figures["undecoded"]


@pytest.mark.parametrize("text", ["a X (LAUGHS)\nb Y (LAUGHS)\n", "a ONE 1 2 3\nb TWO 4 5 6\n"])
def test_kaldis_text_is_not_mistaken_for_another_format(tmp_path, text):
    assert score(tmp_path, ref=text, hyp=text)["words"] == len(text.split()) - 2


def test_a_ctm_is_scored_against_an_stm_by_time(tmp_path):
    figures = score(tmp_path, ref_stm=STM, hyp_ctm=CTM)
    assert counts(figures) == [7, 1, 1, 1] and list(figures["speakers"]) == ["ann", "bo"]
    assert counts(score(tmp_path, ref=STM, hyp=CTM)) == [7, 1, 1, 1]


def test_kaldis_ctm_is_scored_against_its_text(tmp_path):
    hyps = "u2 1 0.00 0.30 GO\nu1 1 0.50 0.30 EIGHT\nu1 1 0.40 0.1 <eps>\nu1 1 0.00 0.40 ENTER\n"
    figures = score(tmp_path, text="u1 ENTER EIGHT\nu2 NO\nu3 YES\n", hyp_ctm=hyps)
    assert counts(figures) == [4, 1, 1, 0]


def test_a_broken_line_is_refused_by_its_number(tmp_path):
    (tmp_path / "ref.trn").write_text("GO (a)\nSTOP\n")
    assert "ref.trn:2 must hold the words" in asr("score", *[tmp_path / "ref.trn"] * 2, expect=2)


@needs_speech
def test_an4s_own_transcription():
    path = SPEECH / "an4/etc/an4_test.transcription"
    assert counts(json.loads(asr("score", path, path, "--json"))) == [773, 0, 0, 0]


@pytest.mark.parametrize(
    ("refs", "hyps", "expected"),
    [
        ("go { left / { up / down } } now", "go down now", [3, 0, 0, 0]),
        ("it is ten", "{ it's / it is } ten", [3, 0, 0, 0]),
        ("{the/this} and/or {uh/@}", "this and/or", [2, 0, 0, 0]),
        ("a { b / } c", "a c", [3, 0, 1, 0]),
        ("a;noun b\\;c", "a b\\;d", [2, 1, 0, 0]),
        ("a (uh) b", "a b", [3, 0, 1, 0]),
    ],
)
def test_trn_has_sclites_notation(tmp_path, refs, hyps, expected):
    assert counts(score(tmp_path, ref=f"{refs} (u)", hyp=f"{hyps} (u)")) == expected


def test_an_optional_word_is_correct_whether_it_is_heard_or_not(tmp_path):
    texts = {"ref": "a I (UH) GO\nb I (UH) GO", "hyp": "a I GO\nb I UH GO"}
    assert counts(score(tmp_path, "--optional-words", **texts)) == [6, 0, 0, 0]


def test_alternatives_are_chosen_by_characters_where_those_are_scored(tmp_path):
    figures = score(tmp_path, ref_trn="今天 { 天气 / 天氣 } 很好 (u)", hyp="u 今天 天氣 好")
    assert figures["rate"] == "cer"
    assert (figures["characters"], figures["character_errors"]) == (6, 1)
    assert counts(figures) == [3, 1, 0, 0]


@pytest.mark.parametrize("hyps", ["it is", "it's", ""])
def test_a_ctm_has_alternatives_and_an_empty_one_offers_nothing(tmp_path, hyps):
    marks = ["* * <ALT_BEGIN>", ".5 .4 it's", "* * <ALT>", ".5 .2 it", ".7 .2 is", "* * <ALT>"]
    ctm = "".join(f"talk A {each}\n" for each in [*marks, "* * <ALT_END>", "1.0 .4 ten"])
    assert score(tmp_path, ref=f"talk {hyps} ten", hyp=ctm)["errors"] == 0


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("hyp_trn", "A (u)\n{ A / B (v)", "hyp.trn:2"),
        ("hyp_trn", "A / B } (u)", "hyp.trn:1"),
        ("hyp_trn", "{ " * 2000 + "A" + " }" * 2000 + " (u)", "hyp.trn:1"),
        ("hyp_ctm", "u 1 0.1 0.1 A\nu 1 * * <ALT_BEGIN>\nv 1 * * <ALT_END>", "hyp.ctm:2"),
        ("hyp_ctm", "u 1 0.1 0.1 A\nu 1 * * B", "hyp.ctm:2"),
        ("hyp_ctm", "u 1 0.1 0.1 A\nu 1 0.2 0.1 NEW YORK", "hyp.ctm:2"),
        ("hyp", "u 1 0.1 0.1 A\nu 1 0.2 0.1 B\nu 1 0.3", "hyp:3"),
    ],
    ids=range(7),
)
def test_broken_notation_is_refused_by_its_line(tmp_path, name, text, place):
    assert f"{place} " in refusal(tmp_path, ref="u A", **{name: text})


def test_one_channel_may_be_called_a_and_1_but_two_must_be_named_alike(tmp_path):
    hyps = "call 1 0.60 0.40 GO\n"
    assert counts(score(tmp_path, ref="call A bo 0.0 2.0 GO ON", hyp=hyps)) == [2, 0, 1, 0]
    assert "call-1" in refusal(tmp_path, ref=STM, hyp=hyps)


def test_ignored_times_need_hypotheses_with_times(tmp_path):
    assert "--format ctm" in refusal(tmp_path, ref=STM, hyp="call\tENTER EIGHT\n")
