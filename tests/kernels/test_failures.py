"""A compiler's error has its cause far from its first line."""

import pytest
import torch

from asr_core.kernels.failures import describe_cause


def test_the_cause_is_taken_out_of_dynamos_wrapper():
    def backend(graph, inputs):
        raise OSError("Command: gcc main.c\n\nmain.c:5:10: fatal error: Python.h: No such file")

    with pytest.raises(Exception, match=r"^backend='backend' raised") as raised:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    cause = "OSError: main.c:5:10: fatal error: Python.h: No such file"
    assert describe_cause(raised.value) == cause


def test_the_cause_is_taken_from_behind_tritons_listing():
    errors = pytest.importorskip("triton.compiler.errors")
    error = errors.CompilationError("def kernel(x):\n    y", None, "y is not defined")
    assert describe_cause(error) == "CompilationError: y is not defined"


def test_any_other_error_gives_its_first_line():
    assert describe_cause(ValueError("\nno shape\nat all")) == "ValueError: no shape"
    assert describe_cause(KeyError()) == "KeyError: "
