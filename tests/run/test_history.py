import json
import random

import pytest

from asr_core.drill.damage import damage
from asr_core.run.crashes import CrashLog
from asr_core.run.history import (
    ACCELERATION,
    HISTORY_FILE,
    TRAINING,
    VALIDATION,
    Activity,
    History,
    review_last_start,
)


def after(*activities, history=None):
    history = history or History()
    for activity in activities:
        history.record_crash(activity, activity.step)
    return history


def three_deaths(step, cost=8.0, place=None):
    return [Activity(place or f"update {step}", step, cost)] * 3


def test_pre_emptions_at_scattered_places_limit_nothing():
    history = after(*(Activity(f"update {n}", n, 8.0) for n in range(50)))
    assert not history.isolated and not history.holds


def test_a_death_while_idle_clears_the_count_the_suspect_and_the_limits():
    history = after(*three_deaths(1), Activity("update 1", 1, 1.0, "innocent"))
    assert history.holds.keys() == {TRAINING, ACCELERATION}
    after(Activity("update 1", 1, idle=True), history=history)
    assert not history.places and not history.isolated and not history.holds


def test_limits_do_not_outlast_their_cause_however_they_have_compounded():
    history = after(*three_deaths(2), *three_deaths(4, cost=4.0))
    assert history.active_limit(TRAINING, 23).ceiling == 2.0
    assert not history.active_limit(TRAINING, 24) and not history.active_limit(ACCELERATION, 24)


def test_a_cause_that_lasts_costs_ever_fewer_deaths_and_is_forgotten_in_the_end():
    history = History()
    step = 0
    episodes = 0
    while step < 100_000:
        step = after(*three_deaths(step), history=history).holds[TRAINING].until
        episodes += 1
    assert episodes == 7
    assert after(*three_deaths(10**8), history=history).holds[TRAINING].updates == 20


def test_deaths_in_validation_limit_validation_alone():
    assert after(*three_deaths(5, place=VALIDATION)).holds.keys() == {VALIDATION}


def die(folder, step=4):
    log = CrashLog(lambda: None)
    log.open(folder, folder, 0, History(), step)
    log.enter(VALIDATION)
    log.record_micro_batch(3.0)
    log.close(as_death=True)


def test_a_start_idles_where_two_have_died_so_that_a_pre_emption_shows(tmp_path):
    class PreEmpted(Exception):
        pass

    def pre_empt():
        raise PreEmpted

    after(*three_deaths(0)[:2]).write(tmp_path / HISTORY_FILE)
    log = CrashLog(pre_empt)
    log.open(tmp_path, tmp_path, 0, History.read(tmp_path / HISTORY_FILE), 0)
    log.enter("update 1")
    with pytest.raises(PreEmpted):
        log.enter("update 0")
    log.close(as_death=True)
    history, _ = review_last_start(tmp_path, tmp_path, 0)
    assert not history.places and not history.holds


@pytest.mark.parametrize("text", ["{}", "[]", "", '{"places": {"x": 1}, "isolated": []}'])
def test_a_damaged_history_starts_afresh_with_a_warning(tmp_path, text):
    (tmp_path / HISTORY_FILE).write_text(text)
    history, (incident,) = review_last_start(tmp_path, tmp_path, 0)
    assert history == History() and incident["event"] == "damaged_history"
    assert review_last_start(tmp_path, tmp_path, 0) == (History(), [])


def test_no_damage_to_the_history_or_an_activity_file_ends_a_start(tmp_path):
    draw = random.Random(0)
    for _ in range(300):
        die(tmp_path)
        review_last_start(tmp_path, tmp_path, 0)
        die(tmp_path)
        damage(draw.choice([tmp_path / HISTORY_FILE, tmp_path / "doing-0"]), draw)
        history, _ = review_last_start(tmp_path, tmp_path, 0)
        history.write(tmp_path / HISTORY_FILE)
        assert History.read(tmp_path / HISTORY_FILE) == history and json.dumps(history.wary)
