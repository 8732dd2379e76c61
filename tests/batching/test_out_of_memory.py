import re
from pathlib import Path

import pytest

from tests.drill.copies import copy_with
from tests.speech import write_part
from tests.support import TRANSDUCER, ZIPFORMER, Run, assert_identical, assert_same_objective

# Its activations dwarf the noise in a process's size, and take little arithmetic.
WIDE = {"model__hidden_dim": 3072, "model__dropout": 0, "train__batch_seconds": 64}
WIDE |= {"train__max_steps": 2, "train__micro_batch_seconds": 1000, "model__layers": 2}
# Any cap turns oneDNN off, which changes the rounding. So a reference has one, out of reach.
OUT_OF_REACH = {"memory__limit_mb": 4000, "memory__preflight": False}


@pytest.fixture(scope="module")
def longer_corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longer")
    write_part(folder / "train", [4 + 0.1 * n for n in range(30)])
    write_part(folder / "dev", [2.0, 3.0], speaker=2)
    return folder


@pytest.fixture(scope="module")
def roomy(tmp_path_factory, longer_corpus):
    """A run that never runs out, and what its process takes before the first batch."""
    run = Run(tmp_path_factory.mktemp("roomy"), longer_corpus, **WIDE).train(**OUT_OF_REACH)
    floor = Run(tmp_path_factory.mktemp("floor"), longer_corpus, distributed__nproc=2, **WIDE)
    return run, find_floor(floor, memory__limit_mb="[null,50]")


def find_floor(run, **overrides):
    """Return the MB that a process takes before the model, from the refusal of too small a cap."""
    run.train(expect=2, **overrides)
    assert run.status["status"] == "refused" and "cannot fit" in run.output
    return int(re.search(r"alone take (\d+) MB", run.output)[1])


def test_a_real_cap_on_one_rank_costs_no_utterance(tmp_path, longer_corpus, roomy):
    reference, floor = roomy
    run = Run(tmp_path, longer_corpus, distributed__nproc=2, memory__preflight=False, **WIDE)
    run.train(memory__limit_mb=f"[null,{floor + 70}]")
    assert {event["rank"] for event in run.events("oom")} == {1}
    assert sum(run.column("oom_retries")) == run.status["incidents"]["oom"]
    assert_same_objective(run, reference)


def test_a_transducer_with_two_views_survives_a_real_cap(tmp_path, longer_corpus, roomy):
    options = WIDE | TRANSDUCER | {"train__batch_seconds": 20}
    run, reference = (Run(tmp_path / x, longer_corpus, **options) for x in ("capped", "roomy"))
    run.train(memory__limit_mb=roomy[1] + 70, memory__preflight=False)
    assert sum(run.column("oom_retries")) and not run.events("set_aside")
    assert_same_objective(run, reference.train(**OUT_OF_REACH))


def test_a_zipformer_with_all_its_randomness_survives_a_real_cap(tmp_path, longer_corpus, roomy):
    options = ZIPFORMER | {"model__zipformer__feedforward_dim": "[3072]", "train__max_steps": 2}
    options |= {"loss__consistency_weight": 0, "train__micro_batch_seconds": 1000}
    options |= {"train__batch_seconds": 40}
    run, reference = (Run(tmp_path / x, longer_corpus, **options) for x in ("capped", "roomy"))
    run.train(memory__limit_mb=roomy[1] + 70, memory__preflight=False)
    assert sum(run.column("oom_retries")) and not run.events("set_aside")
    assert_same_objective(run, reference.train(**OUT_OF_REACH))


def test_the_preflight_finds_the_limit_and_a_resume_keeps_it(tmp_path, longer_corpus, roomy):
    reference, floor = roomy
    run = Run(tmp_path, longer_corpus, memory__limit_mb=floor + 70, **WIDE)
    run.train(train__max_steps=1).train()
    assert "Preflight" not in run.output
    assert run.column("oom_retries") == [0, 0] and max(run.column("micro_batches")) > 1
    assert max(run.column("peak_memory_mb")) <= floor + 70
    assert_same_objective(run, reference)


def test_a_model_that_cannot_fit_is_refused_with_figures(tmp_path, corpus, roomy):
    run = Run(tmp_path, corpus, memory__limit_mb=roomy[1] + 50, model__hidden_dim=100_000)
    run.train(model__layers=2, expect=2)
    assert re.search(r"cannot fit.* 16\.5 M parameters take 63 MB, or 252 MB", run.output)


@pytest.mark.parametrize(("preflight", "epochs"), [(False, 2), (True, 1)])
def test_a_160_second_utterance_is_named_and_training_goes_on(
    tmp_path, own_corpus, roomy, preflight, epochs
):
    (giant,) = write_part(own_corpus / "train", [160], speaker=7)
    (dev_giant,) = write_part(own_corpus / "dev", [160], speaker=8)
    run = Run(tmp_path, own_corpus, data__max_seconds="null", memory__preflight=preflight)
    run.train(memory__limit_mb=roomy[1] + 100, train__max_steps=None, train__max_epochs=epochs)
    assert [(e["utterance"], e["cause"]) for e in run.events("set_aside")] == [
        (giant, "out_of_memory")
    ] * epochs
    assert sum(map(len, run.column("utterances"))) == epochs * 24
    assert f"set aside {epochs}x: {giant}" in run.output
    assert [event["utterance"] for event in run.events("not_decoded")] == [dev_giant]
    assert run.events("validation")[0]["words"] == 14 + 320


def test_a_cap_that_tightens_and_lifts_again_loses_no_utterance(tmp_path, longer_corpus, roomy):
    reference, _ = roomy
    run = Run(tmp_path, longer_corpus, Path(__file__).with_name("squeezed_train.py"), **WIDE)
    run.train(**OUT_OF_REACH)
    assert run.events("memory_wait") and not run.events("set_aside")
    assert_same_objective(run, reference)


def test_faults_in_every_phase_on_every_rank_change_nothing(tmp_path, corpus, without_dropout):
    faults = [
        {"at": "loading", "do": "memory_error", "step": 0},
        {"at": "forward", "do": "oom", "step": 1},
        {"at": "loss", "do": "cuda_oom", "step": 2, "rank": 0},
        {"at": "backward", "do": "oom", "step": 3},
        {"at": "backward", "do": "onednn", "step": 5, "rank": 1},
        {"at": "validation", "do": "oom"},
    ]
    # Without the preflight, which would use up the fault in loading.
    run = Run(tmp_path, corpus, model__dropout=0, distributed__nproc=2, memory__preflight=False)
    run.train(faults=[fault | {"times": 1} for fault in faults])
    assert run.column("oom_retries") == [4, 1, 2, 0, 1, 0, 0, 0]
    assert {e["phase"] for e in run.events("oom")} == {
        "loading",
        "forward",
        "backward",
        "validation",
    }
    assert_same_objective(run, without_dropout)
    assert run.state()["dev"] == pytest.approx(without_dropout.state()["dev"], rel=1e-4)


def test_a_shortage_that_lasts_saves_and_exits_75(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, memory__wait_seconds=0.5)
    run.train(faults=[{"at": "backward", "do": "oom", "step": 4}], expect=75)
    assert run.steps == [3] and not run.events("set_aside")
    assert [event["recompute"] for event in run.events("oom")][-1]
    assert run.train().column("utterances") == unbroken.column("utterances")


def test_a_half_made_optimizer_step_is_never_saved(tmp_path, corpus):
    reference = Run(tmp_path / "reference", corpus, optim="madam", train__max_steps=4).here()
    run = Run(tmp_path, corpus, optim="madam", train__max_steps=4, checkpoint__every_steps=2)
    run.train(faults=[{"at": "optimizer", "do": "oom", "step": 4}], expect=75)
    assert run.steps == [2] and run.events("oom")[0]["phase"] == "optimizer"
    assert_identical(run.train(), reference)


def test_the_preflight_and_validation_disturb_nothing(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, memory__preflight=False, train__validate_every_steps=2).train()
    assert_identical(run, unbroken)


def test_an_error_that_is_not_about_memory_is_never_swallowed(tmp_path, corpus):
    run = Run(tmp_path, corpus, data__num_workers=1)
    run.train(faults=[{"at": "loading", "do": "bug"}], expect=1, traceback=True)
    assert "a bug in the model" in run.output and run.status["status"] == "failed"
    assert not run.events("set_aside")


def test_the_preflight_allows_for_optimizer_state_that_is_still_to_come(
    tmp_path, longer_corpus, roomy, monkeypatch
):
    """Its 100 MB would appear in the first step, and the second would then run out of memory."""
    (tmp_path / "heavy.py").write_text(
        "import torch\n"
        "class Heavy(torch.optim.Adam):\n"
        "    def step(self):\n"
        "        super().step()\n"
        "        if 'table' not in (state := self.state[self.param_groups[0]['params'][0]]):\n"
        "            state['table'] = torch.ones(5000, 5000)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    reference, _ = roomy
    # The floor of one of two ranks is some 35 MB higher, and varies with its threads' stacks.
    floor = find_floor(Run(tmp_path / "floor", longer_corpus, memory__limit_mb=50, **WIDE))
    custom = {"optim": "custom", "optim__target": "heavy.Heavy"}
    custom |= {"optim__args": "{betas:[0.9,0.98],eps:1e-9}", "train__ema_decay": 0.9}
    run = Run(tmp_path, longer_corpus, memory__limit_mb=floor + 197, **WIDE, **custom)
    assert_same_objective(run.train(), reference)
    run.train(train__max_steps=3)  # A resume must not hold the state twice either.
    assert run.column("oom_retries") == [0] * 3 and max(run.column("micro_batches")) > 1


def test_validation_gets_its_micro_batches_back_after_a_shortage(tmp_path, corpus):
    options = {"train__validate_every_steps": 1, "checkpoint__every_steps": 1}
    run = Run(tmp_path, corpus, train__max_steps=6, checkpoint__keep_last=6, **options)
    run.train(faults=[{"at": "validation", "do": "oom", "times": 3}])
    limits = [run.state(step)["memory"][0]["dev"]["limit"] for step in (1, 6)]
    assert limits[0] < 3 and limits[1] > 7  # which holds the largest micro-batch


def test_what_a_model_imports_is_imported_before_the_cap_under_which_it_could_hang(
    tmp_path, corpus
):
    script = copy_with(tmp_path / "recipe", "importing")
    script.with_name("library.py").write_text(
        "from resource import RLIM_INFINITY, RLIMIT_DATA, getrlimit\n"
        "print('Imported under a cap:', getrlimit(RLIMIT_DATA)[0] != RLIM_INFINITY)\n"
    )
    run = Run(tmp_path, corpus, script, train__max_steps=1).train(**OUT_OF_REACH)
    assert re.findall("Imported under a cap: (.*)", run.output) == ["False"]


@pytest.mark.long
def test_the_resampler_is_imported_before_the_cap_under_which_it_could_hang(tmp_path, corpus):
    run = Run(tmp_path, corpus, memory__limit_mb=50)
    outputs = [
        run.train(features__sampling_rate=x, cold=True, expect=2).output for x in (16_000, 8000)
    ]
    without, with_it = (int(re.search(r"alone take (\d+) MB", each)[1]) for each in outputs)
    assert with_it > without + 15
