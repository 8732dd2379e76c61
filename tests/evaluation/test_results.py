"""When a stored result is reused, and what it says of its set."""

import shutil

import numpy as np
import pytest
import soundfile

from asr_core.evaluation import inputs
from tests.speech import write_part
from tests.support import RECIPE, asr
from tests.trainer.direct import DirectRun


@pytest.fixture
def own_corpus(beeps, tmp_path):
    return shutil.copytree(beeps, tmp_path / "corpus")


@pytest.fixture
def run(tmp_path, trained, own_corpus):
    run = DirectRun.copy_of(trained, tmp_path)
    run.overrides["data.corpus_dir"] = own_corpus
    return run


def decodes_anew(run, method="greedy", **overrides):
    path = run.exp_dir / "decode/dev" / method / "hyp.txt"
    before = path.stat().st_mtime_ns
    run.here("decode.py", decode__method=method, **overrides)
    return path.stat().st_mtime_ns != before


@pytest.mark.parametrize("in_place", [False, True])
def test_noise_under_the_same_names_does_not_get_the_clean_result(
    tmp_path, run, own_corpus, in_place
):
    clean = run.here("decode.py").result("greedy")
    noisy = own_corpus if in_place else shutil.copytree(own_corpus, tmp_path / "noisy")
    for path in noisy.glob("dev/*/*/*.flac"):
        samples = soundfile.info(path).frames
        soundfile.write(path, np.random.default_rng(0).normal(0, 0.02, samples), 16000)
    assert run.here("decode.py", data__corpus_dir=noisy).result("greedy")["wer"] > 80 > clean["wer"]

    name = f"dev~{clean['data_identity'][:7]}"
    assert run.result("greedy", name) == clean and name in run.output
    assert f"{name} WER" in asr("report", run.exp_dir, "-o", tmp_path / "report.png")


def test_a_result_is_reused_until_code_or_text_rules_change(tmp_path, run, own_corpus, monkeypatch):
    fork = shutil.copytree(RECIPE, tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))
    source = (fork / "model.py").read_text()
    run.here("decode.py")
    assert not decodes_anew(run, data__corpus_dir=shutil.copytree(own_corpus, tmp_path / "moved"))
    (fork / "model.py").write_text(f"{source}# A note.\n")
    assert not decodes_anew(run, recipe=fork)
    (fork / "model.py").write_text(source.replace("0.5 *", "1 / 2 *"))
    assert decodes_anew(run, recipe=fork) and decodes_anew(run)
    assert decodes_anew(run, text__unicode="NFKC") and decodes_anew(run)
    monkeypatch.setattr(inputs, "library_digest", lambda: "edited")
    assert decodes_anew(run)


def test_a_search_follows_the_contents_of_its_lexicon(tmp_path, run):
    words = tmp_path / "words"
    words.write_text("DO\nRE\n")
    run.here("decode.py", decode__method="prefix_beam", decode__lexicon=words)
    assert not decodes_anew(run, "prefix_beam", decode__lexicon=words)
    words.write_text("MI\nFA\n")
    assert decodes_anew(run, "prefix_beam", decode__lexicon=words)
    assert set(" ".join(run.hypotheses("prefix_beam").values()).split()) == {"MI", "FA"}


def test_an_edited_result_is_kept_and_not_taken_for_the_models(run):
    words = run.here("decode.py").hypotheses("greedy")
    path = run.exp_dir / "decode/dev/greedy/hyp.txt"
    path.write_text("corrected")
    assert run.here("decode.py").hypotheses("greedy") == words
    assert path.with_name("hyp.txt~1").read_text() == "corrected"


def test_a_test_set_named_at_decoding_is_compared_with_the_training_set(tmp_path, run, own_corpus):
    write_part(own_corpus / "test", [1.5, 2.0], speaker=3, beeps=True)
    shutil.copytree(own_corpus / "train/1", own_corpus / "test/1")
    run.here("decode.py", data__test="[test]")
    overlap = run.result("greedy", "test")["overlap"]
    words = "24 of its 26 utterances are also in"
    assert overlap == {"utterances": 24, "ids": [f"1-1-{n:04d}" for n in range(24)]}
    assert run.result("greedy")["overlap"] == {"utterances": 0, "ids": []}
    assert words in run.output
    assert words in (run.exp_dir / "decode/test/greedy/report.txt").read_text()
    assert "24 utterances also in the training set" in asr(
        "report", run.exp_dir, "-o", tmp_path / "report.png"
    )
    # It is the run's training set that counts, whatever this command calls so.
    shutil.rmtree(run.exp_dir / "decode")
    run.here("decode.py", data__test="[test]", data__train="[dev]")
    assert run.result("greedy", "test")["overlap"] == overlap


def test_without_the_training_set_the_overlap_is_unknown(run, own_corpus):
    shutil.rmtree(own_corpus / "train")
    run.here("decode.py")
    assert "not compared" in run.output and run.result("greedy")["overlap"] is None


def test_an_edited_model_is_decoded_only_if_that_is_accepted_and_the_report_says_so(tmp_path, run):
    fork = shutil.copytree(RECIPE, tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))
    (fork / "model.py").write_text((fork / "model.py").read_text().replace("0.5 *", "9 *"))
    expected = run.here("decode.py").result("greedy")
    assert "checkpoint.accept_model_change" in run.here("decode.py", 2, fork).output
    assert run.result("greedy") == expected
    assert decodes_anew(run, recipe=fork, checkpoint__accept_model_change=True)
    assert "of changed code" in asr("report", run.exp_dir, "-o", tmp_path / "report.png")
    assert run.here("decode.py").result("greedy") == expected
