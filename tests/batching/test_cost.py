import json
import math

from hypothesis import given
from hypothesis import strategies as st

from asr_core.batching.budget import Budget
from asr_core.batching.cost import cost, costliest_first, first_micro_batch, share_out
from asr_core.data.plan import Item
from asr_core.run.memory import set_library_defaults

ITEMS = st.lists(st.tuples(st.floats(0.1, 60), st.integers(0, 600)), min_size=1, max_size=40).map(
    lambda sizes: [Item(row, *size) for row, size in enumerate(sizes)]
)


def test_cost_knows_padding_and_the_square_of_the_length():
    long, short = Item(0, 60, 0), Item(1, 6, 0)
    assert cost([long, short]) == cost([long, long])
    assert cost([long]) > 2 * cost([short] * 10)


@given(ITEMS, st.integers(1, 9))
def test_shares_partition_the_update_and_are_balanced_by_cost(items, ranks):
    shares = share_out(items, ranks)
    assert sorted(item for share in shares for item in share) == items
    loads = [sum(cost([item]) for item in share) for share in shares]
    assert max(loads) - min(loads) <= max(cost([item]) for item in items) + 1e-9


@given(ITEMS, st.floats(0.1, 2000))
def test_a_micro_batch_is_as_large_as_the_limit_allows(items, limit):
    items = costliest_first(items)
    batch = first_micro_batch(items, limit, math.inf)
    assert len(batch) == 1 or cost(batch) <= limit
    assert batch == items or cost(items[: len(batch) + 1]) > limit


def test_the_limit_settles_with_few_failures_and_grows_back():
    def run(capacity, updates):
        failures = 0
        for _ in range(updates):
            while cost(batch := first_micro_batch(share, budget.limit, math.inf)) > capacity:
                budget.failed(batch)
                failures += 1
            if len(batch) < len(share):
                budget.cramped()
        return failures

    share, budget = [Item(row, 5, 50) for row in range(40)], Budget()
    run(60, 20)
    assert 1 <= run(60, 280) <= 4
    reloaded = Budget()
    reloaded.load_state_dict(json.loads(json.dumps(budget.state_dict())))
    assert reloaded == budget
    assert run(math.inf, 700) == 0 and budget.limit >= cost(share)


def test_the_users_own_allocator_settings_win(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    set_library_defaults()
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    environment.clear()
    environment["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:64"
    set_library_defaults()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in environment
