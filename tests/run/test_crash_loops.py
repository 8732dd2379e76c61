import json

import pytest

from tests.support import Run, assert_identical, audio_of


def restart_until_finished(run, faults, most):
    for start in range(1, most + 1):
        if run.finish(run.start(faults=faults), expect=None) == 0:
            return start
    raise AssertionError(f"still dying after {most} starts:\n{run.output}")


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ({"at": "loading", "do": "segfault"}, {"data__num_workers": 1}),
        pytest.param(
            {"at": "backward", "do": "kill"}, {"distributed__nproc": 2}, marks=pytest.mark.long
        ),
    ],
)
def test_an_utterance_that_kills_is_isolated_within_six_starts(
    tmp_path, corpus, unbroken, fault, options
):
    killer, run = unbroken.metrics[2]["utterances"][1], Run(tmp_path, corpus, **options)
    restart_until_finished(run, [fault | {"utterance": killer}], most=6)
    assert [event["utterance"] for event in run.events("isolated")] == [killer]
    rest = [[name for name in names if name != killer] for names in unbroken.column("utterances")]
    assert run.column("utterances") == rest


def test_deaths_from_large_batches_shrink_them_and_cost_no_utterance(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus)
    assert restart_until_finished(run, [{"at": "forward", "do": "kill", "above": 4}], most=6) == 4
    assert run.column("utterances") == unbroken.column("utterances")
    assert run.events("micro_batches_shrunk") and not run.events("set_aside")


def test_micro_batches_grow_back_after_pre_emptions(tmp_path, corpus):
    run = Run(tmp_path, corpus, train__max_steps=24)
    for _ in range(3):
        run.train(faults=[{"at": "forward", "do": "kill", "step": 2}], expect=-9)
    counts = run.train().column("micro_batches")
    assert min(counts[1], counts[20]) > 1 and counts[21:] == [1] * 3


def test_kills_in_validation_cost_the_training_nothing(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, train__validate_every_steps=3)
    run.train(faults=[{"at": "validation", "do": "kill"}], expect=-9)
    for _ in range(2):
        run.train(faults=[{"at": "validation", "do": "kill"}], expect=-9)
        assert run.steps[-1] == 3
    run.train(faults=[{"at": "validation", "do": "kill", "step": 6}], expect=-9)
    assert run.steps[-1] == 6  # saved before its first death
    assert run.train().column("micro_batches") == [1] * 8
    assert [each["step"] for each in run.events("validation")] == [3, 6, 8]
    assert run.state(6)["dev"]
    assert_identical(run, unbroken)


def test_slots_that_all_end_in_validation_still_finish_the_training(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, train__validate_every_steps=3)
    faults = [{"at": "validation", "do": "term"}]
    assert restart_until_finished(run, faults, most=12) == 9
    assert [each["step"] for each in run.events("validation_passed_over")] == [3, 6, 8]
    assert_identical(run, unbroken)
    assert [each["step"] for each in run.train().events("validation")] == [8]


def test_a_save_that_kills_is_made_earlier_and_without_a_copy(tmp_path, corpus, unbroken):
    run = Run(tmp_path, corpus, checkpoint__every_steps=4)
    assert restart_until_finished(run, [{"at": "snapshot", "do": "kill"}], most=3) == 2
    assert "died in a save" in run.events("crash")[0]["message"]
    assert run.steps == [2, 4, 8]
    assert_identical(run, unbroken)


def test_a_death_in_the_recipes_own_loop_leads_to_a_save_halfway_there(tmp_path, corpus):
    run = Run(tmp_path, corpus)
    for _ in range(2):
        run.train(faults=[{"at": "loop", "do": "kill", "step": 7}], expect=-9)
    assert run.steps == [3]


def test_an_isolated_utterance_is_tried_again_once_its_file_has_changed(
    tmp_path, own_corpus, unbroken
):
    name, run = unbroken.metrics[0]["utterances"][0], Run(tmp_path, own_corpus, train__max_steps=1)
    run.exp_dir.mkdir()
    as_before_0_5 = {"places": {}, "isolated": [name], "ceiling": 0.1}
    (run.exp_dir / "crashes.json").write_text(json.dumps(as_before_0_5))
    assert name not in run.here().metrics[0]["utterances"] and run.column("micro_batches") == [1]
    audio_of(own_corpus, name).touch()
    assert any(name in each for each in run.here(train__max_steps=12).column("utterances"))
