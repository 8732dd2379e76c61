"""Numerical faults, bad data, and loader workers that die."""

import shutil

import numpy as np
import psutil
import pytest
import soundfile

from tests.speech import audio_of
from tests.support import assert_identical, gradient_gap
from tests.trainer.direct import DirectRun


def lost(run):
    return {(event["utterance"], event["cause"]) for event in run.events("set_aside")}


def without(run, *names):
    return [[name for name in update if name not in names] for update in run.column("utterances")]


def test_an_fp16_overflow_redoes_the_update_at_a_lower_scale(tmp_path, corpus, unbroken):
    run = DirectRun(tmp_path, corpus, precision="fp16", distributed__nproc=2, train__max_steps=4)
    run.train(faults=[{"at": "backward", "do": "nan", "step": 3, "rank": 1, "times": 2}])
    scales = run.column("loss_scale")
    assert scales[2] == scales[1] / 4 and run.events("overflow")[-1]["step"] == 3
    assert run.column("lr") == unbroken.column("lr")[:4]
    assert run.column("utterances") == unbroken.column("utterances")[:4]
    run.here(train__max_steps=5, distributed__nproc=1)
    assert run.column("loss_scale")[-1] == scales[-1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_non_finite_loss_or_gradient_is_traced_to_its_utterance(
    tmp_path, corpus, unbroken, precision
):
    first, second = (unbroken.metrics[n]["utterances"][1] for n in (0, 2))
    faults = [{"at": "loss", "utterance": first}, {"at": "backward", "utterance": second}]
    run = DirectRun(tmp_path, corpus, precision=precision, distributed__nproc=2, train__max_steps=4)
    run.train(faults=[fault | {"do": "nan"} for fault in faults])
    assert lost(run) == {(first, "non_finite"), (second, "non_finite")}
    assert run.column("utterances") == without(unbroken, first, second)[:4]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
    assert precision == "fp32" or min(run.column("loss_scale")) > 1000


def test_the_rest_of_an_update_is_normalised_by_its_own_frames(tmp_path, own_corpus, unbroken):
    name = unbroken.metrics[0]["utterances"][0]
    options = {"model__dropout": 0, "train__max_steps": 1}
    traced = DirectRun(tmp_path / "traced", own_corpus, **options)
    traced.train(faults=[{"at": "backward", "do": "nan", "utterance": name}])
    unread = DirectRun(tmp_path / "unread", own_corpus, **options).here(train__max_steps=0)
    path = audio_of(own_corpus, name)
    path.write_bytes(path.read_bytes()[:5000])
    assert gradient_gap(traced, unread.here()) < 1e-5


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        ({"at": "loss"}, {}, "give a non-finite loss"),
        ({"at": "backward", "times": 20}, {"precision": "fp16"}, "loss scale has collapsed"),
        ({"at": "optimizer"}, {"optim": "madam"}, "is not finite, so it has not been saved"),
    ],
)
def test_divergence_stops_with_a_diagnosis_and_saves_nothing(
    tmp_path, corpus, fault, options, words
):
    run = DirectRun(tmp_path, corpus, checkpoint__every_steps=1, **options)
    run.train(faults=[fault | {"do": "nan", "step": 3}], expect=1)
    assert "diverged" in run.output and words in run.output
    assert run.steps == [1, 2] and run.status["status"] == "failed"


def test_bad_files_are_set_aside_by_name_while_the_ranks_stay_in_step(tmp_path, own_corpus):
    cut_short = audio_of(own_corpus, "1-1-0002")
    not_a_number = audio_of(own_corpus, "1-1-0005")
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    listing.write_text(listing.read_text().replace("0009", "0009" + " DO" * 50))
    run = DirectRun(tmp_path, own_corpus, distributed__nproc=2, data__num_workers=1)
    run.here(train__max_steps=0, distributed__nproc=1)  # a new run would find these three
    audio_of(own_corpus, "1-1-0007").unlink()
    cut_short.write_bytes(cut_short.read_bytes()[:9000])
    soundfile.write(not_a_number, np.full(20_000, np.nan), 16_000, "FLOAT", format="WAV")
    run.train(train__max_steps="null", train__max_epochs=1, data__io_retry_seconds=0)
    causes = {2: "unreadable", 5: "non_finite", 7: "unreadable", 9: "too_long"}
    assert lost(run) == {(f"1-1-000{n}", cause) for n, cause in causes.items()}
    assert sum(map(len, run.column("utterances"))) == 20 and "4 set_aside" in run.output


def test_too_many_utterances_set_aside_stop_the_run(tmp_path, own_corpus):
    listing = own_corpus / "train/1/1/1-1.trans.txt"
    lines = listing.read_text().splitlines()
    listing.write_text("\n".join(line + " DO" * 50 * (n % 2) for n, line in enumerate(lines)))
    run = DirectRun(tmp_path, own_corpus).here(expect=2)
    assert "train.max_set_aside" in run.output and "tokenizer" in run.output
    assert run.steps == [len(run.metrics)]


def test_vanished_storage_saves_and_stops_without_a_loss(tmp_path, own_corpus):
    run = DirectRun(tmp_path, own_corpus, data__io_retry_seconds=0.2, train__max_steps=10_000)
    process = run.start(data__num_workers=2)
    run.wait_for_step(1, process)
    moved = shutil.move(own_corpus, tmp_path / "elsewhere")
    run.finish(process, expect=2)
    assert "Restore the storage" in run.output and run.steps == [len(run.metrics)]
    last = len(run.metrics) + 2
    reference = DirectRun(tmp_path / "reference", moved).here(train__max_steps=last)
    assert_identical(run.here(data__corpus_dir=moved, train__max_steps=last), reference)


@pytest.mark.parametrize(("action", "words"), [("kill", "SIGKILL"), ("suspend", "frozen for 2 s")])
def test_a_dead_or_frozen_worker_is_replaced(tmp_path, corpus, unbroken, action, words):
    run = DirectRun(tmp_path, corpus, data__num_workers=1, distributed__timeout_seconds=2)
    process = run.start(faults=[{"at": "forward", "do": "slow"}])
    run.wait_for_step(1, process)
    (worker,) = psutil.Process(process.pid).children()
    getattr(worker, action)()
    run.finish(process)
    (event,) = run.events("worker_replaced")
    assert f"loader worker 0 (pid {worker.pid})" in event["message"] and words in event["message"]
    assert_identical(run, unbroken)


def test_a_worker_that_keeps_dying_is_named_with_its_file_after_a_save(tmp_path, corpus, unbroken):
    name = unbroken.metrics[2]["utterances"][0]
    run = DirectRun(tmp_path, corpus, data__num_workers=1)
    run.train(faults=[{"at": "loading", "do": "segfault", "utterance": name}], expect=1)
    assert len(run.events("worker_replaced")) == 2 and run.steps == [2]
    assert "loader worker 0" in run.status["message"] and f"{name}.flac" in run.status["message"]


def test_slow_storage_is_waited_for(tmp_path, corpus, unbroken):
    run = DirectRun(tmp_path, corpus, data__num_workers=2, distributed__timeout_seconds=3)
    assert_identical(run.train(faults=[{"at": "loading", "do": "slow"}]), unbroken)


@pytest.mark.parametrize(
    "change", [{"do": "kil"}, {"at": "foward"}, {"do": "nan"}, {"stpe": 3}], ids=str
)
def test_a_misspelt_fault_fails_its_test(tmp_path, corpus, change):
    with pytest.raises(AssertionError, match="No such"):
        DirectRun(tmp_path, corpus).train(
            faults=[{"at": "forward", "do": "slow"} | change], expect=None
        )
