import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import MonkeyPatch

from asr_core.distributed import buckets

SHAPES = st.lists(st.integers(0, 4), max_size=3)


@given(st.lists(st.tuples(SHAPES, st.integers(0, 1)), min_size=1, max_size=12))
def test_each_tensor_gets_its_owners_values_whatever_its_layout(described):
    def make(seed):
        torch.manual_seed(seed)
        return [torch.randn(shape).permute(list(range(len(shape)))[::-1]) for shape, _ in described]

    owners = [owner for _, owner in described]
    by_rank = [make(0), make(1)]
    expected = [make(owner)[index] for index, owner in enumerate(owners)]
    sent = {}

    def run(rank):
        transfers = []

        def broadcast(tensor, owner):
            assert tensor.is_contiguous()
            if owner == rank:
                sent[len(transfers)] = tensor.clone()
            tensor.copy_(sent.get(len(transfers), tensor))
            transfers.append(tensor.numel())

        with MonkeyPatch.context() as patch:
            patch.setattr(buckets, "_MIN_ELEMENTS", 20)
            buckets.Buckets(by_rank[rank], owners).exchange_(rank, broadcast)
        return transfers

    assert run(0) == run(1) == run(0)  # Rank 0 hears from rank 1 at its second turn.
    torch.testing.assert_close(by_rank, [expected, expected], rtol=0, atol=0)
