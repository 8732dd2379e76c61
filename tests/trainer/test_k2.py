"""Whole runs with k2, wherever it imports beside this torch; and the refusals without it."""

import math
import re
import sys

import pytest
import torch

from asr_core.lattices.install import k2_problem
from tests.speech import audio_of, write_part
from tests.support import Run, asr, assert_identical, assert_same_objective

needs_k2 = pytest.mark.skipif(bool(k2_problem()), reason="needs a k2 that is built for this torch")
MMI = {"loss__kind": "mmi"}


@pytest.mark.parametrize(
    ("override", "broken"),
    [(MMI, True), ({"decode__method": "hlg"}, False), ({"+exp": "conformer_mmi"}, False)],
)
def test_asking_for_k2_without_it_is_refused_before_any_work(
    tmp_path, corpus, monkeypatch, override, broken
):
    monkeypatch.setitem(sys.modules, "k2", None)
    if broken:  # as a build for another torch fails
        (tmp_path / "k2.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["k2"]
    run = Run(tmp_path, corpus, **override).here(expect=2)
    command = f".torch{torch.__version__.partition('+')[0]}' | head"
    for output in (run.output, asr("doctor")):
        assert command in output and ("undefined symbol" if broken else "not installed") in output
    assert run.status["status"] == "refused" and not (tmp_path / "data").exists()


@needs_k2
def test_mmi_resumes_exactly_and_decodes_without_k2(tmp_path, corpus, monkeypatch):
    reference = Run(tmp_path / "reference", corpus, **MMI).here()
    run = Run(tmp_path, corpus, checkpoint__every_steps=2, **MMI)
    run.train(faults=[{"at": "backward", "step": 6, "do": "kill"}], expect=None)
    assert_identical(run.here(), reference)
    assert min(run.column("mmi_loss")) > 0
    monkeypatch.setitem(sys.modules, "k2", None)
    assert run.here("decode.py").result("greedy")["utterances"] == 5


@needs_k2
def test_mmi_gives_the_same_gradients_on_the_accelerated_path(tmp_path, corpus):
    plain, run = (Run(tmp_path / name, corpus, model__dropout=0, **MMI) for name in "ab")
    assert_same_objective(run.here(train__accelerate="true"), plain.here())
    assert all(run.column("accelerated"))


@needs_k2
def test_a_dev_pair_that_training_never_saw_has_a_finite_loss(tmp_path, own_corpus):
    (own_corpus / "dev/2/1/2-1.trans.txt").write_text("2-1-0004 OD IMZ\n")
    run = Run(tmp_path, own_corpus, train__max_steps=1, **MMI).here()
    assert math.isfinite(run.state()["dev"]["loss"])


@needs_k2
def test_k2_running_out_of_memory_costs_no_utterance(tmp_path, monkeypatch):
    write_part(tmp_path / "corpus/train", [4 + 0.1 * n for n in range(30)])
    write_part(tmp_path / "corpus/dev", [2.0], speaker=2)
    options = {"model__dropout": 0, "train__batch_seconds": 90, "train__max_steps": 3, **MMI}
    options |= {"memory__preflight": False, "loss__lattice_beam": 50}
    options |= {"tokenizer__kind": "bpe", "tokenizer__vocab_size": 20}
    reference = Run(tmp_path / "reference", tmp_path / "corpus", **options).here()

    capped = Run(tmp_path / "capped", tmp_path / "corpus", distributed__nproc=2, **options)
    capped.train(memory__limit_mb="[null,50]", expect=2)
    floor = int(re.search(r"alone take (\d+) MB", capped.output)[1])
    assert capped.train(memory__limit_mb=f"[null,{floor + 60}]").events("oom")
    assert_same_objective(capped, reference)

    monkeypatch.setenv("K2_MAX_CPU_MEM_ALLOCATE", "5000000")
    limited = Run(tmp_path / "limited", tmp_path / "corpus", **options).train()
    assert "k2 has failed a check" in limited.events("oom")[0]["error"]
    assert_same_objective(limited, reference)


@needs_k2
def test_the_graph_decodes_as_well_as_greedy_also_when_k2_is_short_of_memory(
    tmp_path, trained, beeps, monkeypatch
):
    run = trained.copy(tmp_path)
    expected = run.here("decode.py", decode__method="hlg").hypotheses("hlg")
    assert run.result("hlg")["errors"] <= run.result("greedy")["errors"]
    (arpa,) = tmp_path.glob("data/prepared/*/lm3-*/lm.arpa")
    weights = [f"--{k.replace('_', '-')}={v}" for k, v in run.result("hlg")["weights"].items()]
    audio = audio_of(beeps, "2-1-0004")
    printed = asr("transcribe", run.exp_dir, audio, "--method=hlg", "--lm", arpa, *weights)
    assert printed == f"2-1-0004\t{expected['2-1-0004']}\n"

    monkeypatch.setenv("K2_MAX_CPU_MEM_ALLOCATE", "600000")
    run.decode(decode__method="hlg", decode__lattice_beam=8.001)
    assert run.events("oom") and run.hypotheses("hlg") == expected
