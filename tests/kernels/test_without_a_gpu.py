"""The kernels' values under Triton's interpreter, and their code for two generations of GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ENVIRONMENT, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_80's code also runs on an RTX 3090


def call(function, arguments, **environment):
    command = [sys.executable, "-m", "tests.kernels.cases", function, json.dumps(arguments)]
    environment = os.environ | ENVIRONMENT | environment
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_each_kernel_equals_its_plain_function_forwards_and_backwards():
    """The interpreter has no bf16. fp16 takes the same tiles, and fp32 smaller ones."""
    cases = [
        ("relative", "float16", {"heads": 1, "size": 64, "frames": [70, 1, 64]}),
        ("local", "float32", {"frames": [37, 1, 32], "longest": 64}),
        ("causal", "float32", {"frames": [37, 1, 32], "size": 8}),
        ("cross", "float16", {"frames": [70, 2, 64], "heads": 1}),
        ("depthwise", "float32", {"kernel": 5, "frames": [150, 1, 3]}),
        ("first_layer", "float32", {"channels": 130}),
        ("moments", "float32", {}),
        ("transducer", "float32", {}),
        ("transducer", "float32", {"width": 3}),
        ("transducer", "float32", {"width": 2, "counts": [6, 1, 0, 2], "modified": True}),
        ("ctc", "float32", {}),
        ("ctc", "float16", {"classes": 1030, "frames": [5, 2], "counts": [3, 1]}),
    ]
    for case, gaps in zip(cases, call("interpreted", [cases], TRITON_INTERPRET="1"), strict=True):
        assert 0 < max(gaps) < {"float32": 2e-5, "float16": 4e-3}[case[1]], case


@pytest.mark.parametrize(
    ("capability", "kernel_size"),
    [
        (80, 3),
        pytest.param(80, 31, marks=pytest.mark.long),
        pytest.param(90, 31, marks=pytest.mark.long),
    ],
)
def test_each_kernel_compiles_within_the_shared_memory_and_without_atomics(capability, kernel_size):
    """Attention is in the form that needs the most: the widest head, and 40 s at a speed of 0.9.

    The convolution takes no shared memory at any size, but 31 unrolled taps are slow to compile.
    """
    cases = [
        ("local", "bfloat16", {"size": 128, "longest": 1152}),
        ("causal", "float16", {"size": 64}),
        ("depthwise", "bfloat16", {"kernel": kernel_size, "channels": 512}),
        ("first_layer", "bfloat16", {"channels": 512}),
        ("ctc", "bfloat16", {"classes": 5000, "most": 256}),
        ("transducer", "float32", {"frames": [1112, 40], "counts": [20, 3]}),
        ("moments", "float32", {}),
    ]
    built = call("compiled", [cases, capability])
    for name, shared, has_atomics in built:
        assert shared <= SHARED_BYTES[capability] and not has_atomics, name
    source = "".join(path.read_text() for path in (ROOT / "asr_core/kernels/gpu").glob("*.py"))
    assert {each[0] for each in built} == set(re.findall(r"^ +(_\w+)\[", source, re.M))
