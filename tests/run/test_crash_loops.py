import json
import random

import pytest

from asr_core.run import crashes
from tests.support import Run


def restart_until_finished(run, faults, most):
    for start in range(1, most + 1):
        if run.finish(run.start(faults=faults), expect=None) == 0:
            return start
    raise AssertionError(f"still dying after {most} starts:\n{run.output}")


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ({"at": "loading", "do": "segfault"}, {"data__num_workers": 1}),
        ({"at": "backward", "do": "kill"}, {"distributed__nproc": 2}),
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


def die(folder, place, *, utterance=None, idle=False):
    """One start that reaches `place` and is killed there; return the next start's history."""
    guard = crashes.CrashLog(lambda: None)
    guard.open(folder, folder, 0, {"places": {}, "isolated": [], "ceiling": None})
    guard.enter(place)
    guard.note(1.0, utterance, idle=idle)
    guard.close(as_death=True)
    return crashes.review(folder, folder)[0]


def test_pre_emptions_at_scattered_places_isolate_nothing(tmp_path):
    draw = random.Random(0)
    for _ in range(10):
        history = die(tmp_path, f"update {draw.randrange(50)}")
    assert history["isolated"] == [] and max(p["deaths"] for p in history["places"].values()) < 3


def test_a_death_while_idle_clears_the_count_and_the_suspect(tmp_path):
    for utterance in (None, None, None, "innocent"):
        die(tmp_path, "update 1", utterance=utterance)
    assert die(tmp_path, "update 1", idle=True)["places"] == {}
    assert json.loads((tmp_path / crashes.HISTORY).read_text())["isolated"] == []
