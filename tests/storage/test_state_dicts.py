import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from asr_core.errors import Refused
from asr_core.storage import state_dicts

KEYS = st.sampled_from([1, "1", "a", "a/1", (1, 2), None, "dict"])
LEAVES = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3))
LEAVES |= st.integers(0, 3).map(torch.arange) | st.integers(0, 3).map(np.ones)
TREES = st.recursive(
    LEAVES,
    lambda x: (
        st.lists(x, max_size=4)
        | st.lists(x, max_size=4).map(tuple)
        | st.dictionaries(KEYS, x, max_size=4)
    ),
    max_leaves=12,
)


def stored(tree):
    outline, tensors = state_dicts.split(tree, "it")
    return state_dicts.join(
        json.loads(json.dumps(outline)), load(save(state_dicts.clone_overlapping(tensors))).get
    )


@given(TREES)
def test_any_tree_comes_back_from_json_and_safetensors(tree):
    assert repr(stored(tree)) == repr(tree)


def test_tensors_that_share_memory_are_stored_whole():
    whole = torch.arange(6)
    first, again, part = stored([whole, whole, whole[2:4]])
    assert first is again and first.equal(whole) and part.tolist() == [2, 3]


def test_what_would_need_a_pickle_is_refused_by_its_path():
    with pytest.raises(Refused, match="cannot be saved: a/0 is a set"):
        state_dicts.split({"a": [set()]}, "it")
