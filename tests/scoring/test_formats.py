"""sclite's formats. Where sclite is installed (Debian's sctk), it gives the right figures."""

import json
import random
import re
import shutil
import subprocess

import pytest

from tests.support import SPEECH, asr, needs_speech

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


def score(folder, **texts):
    paths = [folder / name.replace("_", ".") for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text)
    return json.loads(asr("score", *paths, "--json"))


def counts(figures):
    return [figures[key] for key in ("words", "substitutions", "deletions", "insertions")]


@pytest.mark.parametrize("names", [("ref_trn", "hyp_trn"), ("ref", "hyp")])
def test_trn_has_the_id_at_the_end(tmp_path, names):
    said = "<s> ENTER EIGHT </s> (a-1)\nSTOP (a-2)\nGO ON NOW (b-1)\nYES PLEASE (b-2)\n (b-3)\n"
    heard = "SO ON NOW (b-1 -512)\nENTER EIGHT (a-1)\nSTOP (a-2)\nYES PLEASE (b-2)\n(b-3)\n"
    figures = score(tmp_path, **dict(zip(names, (said, heard), strict=True)))
    assert figures["wer"] == 12.5 and counts(figures) == [8, 1, 0, 0] and not figures["undecoded"]


@pytest.mark.parametrize("text", ["a X (LAUGHS)\nb Y (LAUGHS)\n", "a ONE 1 2 3\nb TWO 4 5 6\n"])
def test_kaldis_text_is_not_mistaken_for_another_format(tmp_path, text):
    assert score(tmp_path, ref=text, hyp=text)["words"] == len(text.split()) - 2


def test_a_ctm_is_scored_against_an_stm_by_time(tmp_path):
    figures = score(tmp_path, ref_stm=STM, hyp_ctm=CTM)
    assert counts(figures) == [7, 1, 1, 1] and list(figures["speakers"]) == ["ann", "bo"]
    assert counts(score(tmp_path, ref=STM, hyp=CTM)) == [7, 1, 1, 1]


def test_kaldis_ctm_is_scored_against_its_text(tmp_path):
    heard = "u2 1 0.00 0.30 GO\nu1 1 0.50 0.30 EIGHT\nu1 1 0.40 0.1 <eps>\nu1 1 0.00 0.40 ENTER\n"
    figures = score(tmp_path, text="u1 ENTER EIGHT\nu2 NO\nu3 YES\n", hyp_ctm=heard)
    assert counts(figures) == [4, 1, 1, 0]


def test_a_broken_line_is_refused_by_its_number(tmp_path):
    (tmp_path / "ref.trn").write_text("GO (a)\nSTOP\n")
    assert "ref.trn:2 must hold the words" in asr("score", *[tmp_path / "ref.trn"] * 2, expect=2)


@needs_speech
def test_an4s_own_transcription():
    path = SPEECH / "an4/etc/an4_test.transcription"
    assert counts(json.loads(asr("score", path, path, "--json"))) == [773, 0, 0, 0]


@pytest.mark.skipif(not shutil.which("sctk"), reason="needs sclite")
@pytest.mark.parametrize("seed", range(4))
def test_the_errors_are_those_that_sclite_counts(tmp_path, seed):
    draw, stm, ctm = random.Random(seed), STM * (seed == 0), CTM * (seed == 0)
    for number in range(30 * bool(seed)):
        words = [f"W{n}" for n in draw.sample(range(1000), draw.randint(1, 5))]
        said = (f"{{ {x} / OTHER }}" if draw.random() < 0.2 else x for x in words)
        stm += f"talk A ann {3 * number + 0.5:.2f} {3 * number + 3:.2f} {' '.join(said)}\n"
        for place, word in enumerate(words):
            if heard := draw.choice([word] * 7 + ["OTHER", ""]):
                ctm += f"talk A {3 * number + 0.71 * place:.2f} 0.40 {heard}\n"
    ours = score(tmp_path, ref_stm=stm, hyp_ctm=ctm)
    command = [
        "sctk",
        "sclite",
        "-r",
        "ref.stm",
        "stm",
        "-h",
        "hyp.ctm",
        "ctm",
        "-o",
        "rsum",
        "stdout",
    ]
    report = subprocess.check_output(command, cwd=tmp_path, text=True)
    _, words, *_, errors, _ = map(int, re.findall(r"\d+", re.search(r"\| Sum .*", report)[0])[:8])
    assert (ours["words"], ours["errors"]) == (words, errors)
