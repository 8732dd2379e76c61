from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_core.data.load.plan import Plan, Position


class Durations(SimpleNamespace):
    def __len__(self):
        return len(self.milliseconds)


def make_plan(milliseconds, batch_seconds, seed=0):
    lengths = np.array(milliseconds, dtype=np.int32)
    manifest = Durations(milliseconds=lengths, characters=lengths // 100, fingerprint="")
    return Plan(manifest, seed=seed, batch_seconds=batch_seconds, speeds=[0.9, 1.0, 1.1])


def epoch_of(plan, epoch):
    return [plan.update(Position(epoch, n)) for n in range(plan.updates_in(epoch))]


@given(
    st.lists(st.integers(1, 40_000), min_size=1, max_size=400), st.floats(0.01, 500), st.integers()
)
def test_an_epoch_uses_each_utterance_once_within_the_batch_size(lengths, batch_seconds, seed):
    updates = epoch_of(make_plan(lengths, batch_seconds, seed), 3)
    assert sorted(item.row for each in updates for item in each.items) == list(range(len(lengths)))
    for update in updates:
        seconds = sum(item.seconds for item in update.items)
        assert len(update.items) == 1 or 0 < seconds <= batch_seconds + 1e-3
    assert [update.ends_epoch for update in updates] == [False] * (len(updates) - 1) + [True]


def test_any_position_can_be_reached_without_those_before_it():
    lengths = range(1000, 3000, 7)
    stream = make_plan(lengths, 20).updates_from(Position())
    for update in [next(stream) for _ in range(100)][::9]:
        assert make_plan(lengths, 20).update(update.position) == update


def test_seeds_and_epochs_give_other_orders_and_speeds_are_even():
    lengths = range(1000, 4000)
    plans = [
        epoch_of(make_plan(lengths, 20, seed), epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len({tuple(item.row for item in plan[0].items) for plan in plans}) == 3
    speeds = [item.speed for update in plans[0] for item in update.items]
    assert [speeds.count(each) for each in (0.9, 1.0, 1.1)] == pytest.approx([1000] * 3, rel=0.1)


def test_padding_is_small_on_a_wide_spread_of_lengths():
    lengths = np.random.RandomState(0).uniform(1000, 17_000, 20_000)
    updates = epoch_of(make_plan(lengths, 200), 0)
    padded = sum(len(each.items) * max(item.seconds for item in each.items) for each in updates)
    assert sum(item.seconds for each in updates for item in each.items) / padded > 0.95


def test_version_1_of_the_order_never_changes():
    plan = make_plan([500 + 37 * n % 1900 for n in range(900)], 4, seed=42)
    found = [(item.row, item.speed) for item in plan.update(Position(2, 5)).items]
    assert (plan.updates_in(2), found) == (444, [(681, 0.9), (890, 1.0), (65, 0.9)])
