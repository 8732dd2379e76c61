import json
from random import Random

import pytest

from asr_core.drill import damage


@pytest.mark.parametrize("content", [b"", b"7", b"{}\n", b'{"step": 3}\n' * 9])
def test_each_way_changes_the_file_and_does_the_same_for_the_same_seed(tmp_path, content):
    path = tmp_path / "state.json"

    def after(method, seed):
        path.write_bytes(content)
        assert path.name in method(path, Random(seed))
        return path.read_bytes() if path.exists() else None

    path.write_bytes(content)
    for method in [*damage.applicable_methods(path), damage.damage]:
        for seed in range(20):
            assert content != after(method, seed) == after(method, seed)
    json.loads(after(damage.replace_json, 0))


def test_a_flip_changes_one_bit(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(bytes(100))
    damage.flip_bit(path, Random(0))
    assert path.stat().st_size == 100 and int.from_bytes(path.read_bytes(), "big").bit_count() == 1
