import json
from pathlib import Path

import pytest

from asr_core.run.history import HISTORY_FILE, History
from tests.speech import audio_of
from tests.support import Run, assert_identical

BRIEF_IDLE = Path(__file__).with_name("brief_idle_train.py")


def start_once(run, fault, expect=None):
    return run.finish(run.start(script=BRIEF_IDLE, faults=[fault]), expect)


def restart_until_finished(run, fault, max_starts):
    for start in range(1, max_starts + 1):
        if start_once(run, fault) == 0:
            return start
    raise AssertionError(f"still dying after {max_starts} starts:\n{run.output}")


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ({"at": "loading", "do": "segfault"}, {"data__num_workers": 1}),
        (
            {"at": "backward", "do": "kill"},
            {"distributed__nproc": 2, "distributed__max_restarts": 5},
        ),
    ],
    ids=["in a loader worker", "on two ranks"],
)
def test_an_utterance_that_kills_is_isolated_within_six_starts(
    tmp_path, corpus, unbroken, fault, options
):
    planned = unbroken.column("utterances")[:2]
    killer = planned[1][1]
    run = Run(tmp_path, corpus, train__max_steps=2, memory__preflight=False, **options)
    commands = 1 if "distributed__nproc" in options else 6  # The launcher starts its ranks again.
    restart_until_finished(run, fault | {"utterance": killer}, max_starts=commands)
    assert [event["utterance"] for event in run.events("isolated")] == [killer]
    assert run.column("utterances") == [planned[0], [x for x in planned[1] if x != killer]]


def test_deaths_from_large_batches_shrink_them_for_20_updates_and_cost_no_utterance(
    tmp_path, corpus, unbroken
):
    run = Run(tmp_path, corpus)
    fault = {"at": "forward", "do": "kill", "above": 4}
    assert restart_until_finished(run, fault, max_starts=6) == 4
    assert run.column("utterances") == unbroken.column("utterances")
    assert run.events("micro_batches_shrunk") and not run.events("set_aside")
    survived = [len(names) > 4 for names in unbroken.column("utterances")].index(True)
    counts = run.train(train__max_steps=survived + 22).column("micro_batches")
    assert counts[survived + 19] > 1 and counts[survived + 20 :] == [1, 1]


def test_kills_in_validation_cost_the_training_nothing(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, train__validate_every_steps=3)
    fault = {"at": "validation", "do": "kill"}
    start_once(run, fault, expect=-9)
    for _ in range(2):
        start_once(run, fault, expect=-9)
        assert run.steps[-1] == 3
    start_once(run, fault | {"step": 6}, expect=-9)
    assert run.steps[-1] == 6  # saved before its first death
    assert run.train().column("micro_batches") == [1] * 8
    assert [each["step"] for each in run.events("validation")] == [3, 6, 8]
    assert run.state(6)["dev"]
    assert_identical(run, unbroken)


def test_slots_that_all_end_in_validation_still_finish_the_training(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, train__validate_every_steps=3)
    run.exp_dir.mkdir()
    History(unfinished_validations=4).write(run.exp_dir / HISTORY_FILE)
    # Two more starts use up the first validation's six tries, and each later one gets one try.
    assert restart_until_finished(run, {"at": "validation", "do": "term"}, max_starts=8) == 5
    assert [each["step"] for each in run.events("validation_passed_over")] == [3, 6, 8]
    assert_identical(run, unbroken)
    assert [each["step"] for each in run.train().events("validation")] == [8]


def test_a_save_that_kills_is_made_earlier_and_without_a_copy(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, checkpoint__every_steps=4)
    assert restart_until_finished(run, {"at": "snapshot", "do": "kill"}, max_starts=3) == 2
    assert "died in a save" in run.events("crash")[0]["message"]
    assert run.steps == [2, 4, 8]
    assert_identical(run, unbroken)


def test_a_death_in_the_recipes_own_loop_leads_to_a_save_halfway_there(tmp_path, corpus):
    run = Run(tmp_path, corpus)
    for _ in range(2):
        start_once(run, {"at": "loop", "do": "kill", "step": 2}, expect=-9)
    assert run.steps == [1] and "the loop after step 2" in run.events("crash")[0]["message"]


def test_an_isolated_utterance_is_tried_again_once_its_file_has_changed(
    tmp_path, own_corpus, unbroken
):
    name = unbroken.metrics[0]["utterances"][0]
    run = Run(tmp_path, own_corpus, train__max_steps=1)
    run.exp_dir.mkdir()
    as_in_0_1 = {"places": {}, "isolated": [name], "ceiling": 0.1}
    (run.exp_dir / "crashes.json").write_text(json.dumps(as_in_0_1))
    assert name not in run.here().metrics[0]["utterances"] and run.column("micro_batches") == [1]
    audio_of(own_corpus, name).touch()
    assert any(name in each for each in run.here(train__max_steps=12).column("utterances"))
