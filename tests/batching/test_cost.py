import json
import math

from hypothesis import given
from hypothesis import strategies as st

from asr_core.batching.budget import Budget
from asr_core.batching.cost import Cost
from asr_core.data.load.plan import Item

COST = Cost()
ITEMS = st.lists(st.tuples(st.floats(0.1, 60), st.integers(0, 600)), min_size=1, max_size=40).map(
    lambda sizes: [Item(row, *size) for row, size in enumerate(sizes)]
)


def test_cost_knows_padding_and_the_square_of_the_length():
    long = Item(0, 60, 0)
    short = Item(1, 6, 0)
    assert COST.of([long, short]) == COST.of([long, long])
    assert COST.of([long]) > 2 * COST.of([short] * 10)


@given(ITEMS, st.integers(1, 9))
def test_shares_partition_the_update_and_are_balanced_by_cost(items, ranks):
    shares = COST.split_among_ranks(items, ranks)
    assert sorted(item for share in shares for item in share) == items
    loads = [sum(COST.of([item]) for item in share) for share in shares]
    assert max(loads) - min(loads) <= max(COST.of([item]) for item in items) + 1e-9


@given(ITEMS, st.floats(0.1, 2000))
def test_a_micro_batch_is_as_large_as_the_limit_allows(items, limit):
    items = COST.costliest_first(items)
    batch = COST.first_micro_batch(items, limit, math.inf)
    assert len(batch) == 1 or COST.of(batch) <= limit
    assert batch == items or COST.of(items[: len(batch) + 1]) > limit


def test_the_limit_settles_with_few_failures_and_grows_back():
    def run(capacity, updates):
        failures = 0
        for _ in range(updates):
            while (
                COST.of(batch := COST.first_micro_batch(share, budget.limit, math.inf)) > capacity
            ):
                budget.record_failure(batch)
                failures += 1
            if len(batch) < len(share):
                budget.record_split()
        return failures

    share = [Item(row, 5, 50) for row in range(40)]
    budget = Budget(COST)
    run(60, 20)
    assert 1 <= run(60, 280) <= 4
    reloaded = Budget(COST)
    reloaded.load_state_dict(json.loads(json.dumps(budget.state_dict())))
    assert reloaded == budget
    assert run(math.inf, 700) == 0 and budget.limit >= COST.of(share)
