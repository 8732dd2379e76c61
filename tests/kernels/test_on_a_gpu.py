"""The kernels themselves, at the sizes that people use."""

import pytest
import torch

from tests.kernels.cases import CASES, gaps, results

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BOUNDS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LONG = {"frames": [1112, 1, 300, 64], "longest": 1152}  # 40 s, slowed to 0.9
SIZES = [
    ("relative", torch.bfloat16, {"size": 64, "heads": 8, **LONG}),
    ("relative", torch.float16, {"size": 128}),
    ("local", torch.bfloat16, {"size": 36, "heads": 4}),
    ("local", torch.float32, {"size": 24}),
    ("causal", torch.bfloat16, {"size": 64}),
    ("causal", torch.float16, {"size": 80}),
    ("cross", torch.bfloat16, {"size": 64, **LONG}),
    ("cross", torch.float32, {"size": 96}),
    ("depthwise", torch.bfloat16, {"kernel": 31, "channels": 512, "frames": LONG["frames"]}),
    ("depthwise", torch.float16, {"kernel": 15, "channels": 144}),
    ("first_layer", torch.bfloat16, {"channels": 512, "rows": 50_001}),
    ("first_layer", torch.float32, {"channels": 20}),
    ("ctc", torch.bfloat16, {"classes": 5000, "frames": [400, 9], "counts": [70, 0], "most": 128}),
    ("ctc", torch.float16, {"classes": 29, "frames": [1112, 40], "counts": [650, 20]}),
    ("ctc", torch.float32, {}),
    ("moments", torch.float32, {}),
    ("transducer", torch.float32, {}),
    ("transducer", torch.float32, {"frames": [140, 70], "counts": [40, 90], "width": 5}),
]


@pytest.mark.parametrize(("name", "dtype", "sizes"), SIZES)
def test_a_kernel_equals_its_plain_function_and_repeats_bit_for_bit(name, dtype, sizes):
    assert max(gaps(name, "cuda", dtype, **sizes)) < BOUNDS[dtype]
    kernel, _, inputs = CASES[name]("cuda", dtype, **sizes)
    torch.testing.assert_close(results(kernel, inputs), results(kernel, inputs), rtol=0, atol=0)
