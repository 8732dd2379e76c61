"""Writing a module as an ONNX graph, quantising that, and running it."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_core import __version__
from asr_core.errors import Refused
from asr_core.layers import portable
from asr_core.system.oom import is_out_of_memory

# A runtime refuses a file with higher stamps than it knows, and torch's defaults rise with torch.
OPSET = 18  # the lowest that torch's exporter writes without converting
IR_VERSION = 8  # the one that came with that opset
_MAX_FILE_BYTES = 1900 << 20  # one file holds 2 GiB; a larger model has its weights beside it


def write_graph(
    path: Path,
    module: nn.Module,
    inputs: Mapping[str, tuple[Tensor, Sequence[int]]],
    outputs: Sequence[str],
    metadata: Mapping[str, object],
) -> None:
    """Export a module as an ONNX graph.

    Args:
        path: The file to write.
        module: The module.
        inputs: For each input's name, an example and its axes of free size. Those must not be 1 in
            the example, or they pass for constants.
        outputs: The names of the outputs.
        metadata: What sherpa-onnx reads from the graph.
    """
    is_large = sum(each.nbytes for each in module.parameters()) > _MAX_FILE_BYTES
    examples = tuple(example for example, _ in inputs.values())
    free_axes = torch.export.ShapesCollection()  # This also suits a `forward` that takes *args.
    for example, axes in inputs.values():
        free_axes[example] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with refusing_on_error("it cannot be written as ONNX"), _quiet():
        with portable.enabled(), torch.no_grad():
            program: Any = torch.onnx.export(
                module.eval(),
                examples,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=free_axes.dynamic_shapes(module, examples),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        program.model.ir_version = IR_VERSION
        program.model.metadata_props.update({key: str(value) for key, value in metadata.items()})
        program.model.doc_string = f"From asr-core {__version__}"
        _remove_annotations(program.model.graph)
        program.save(path, external_data=is_large)


def _remove_annotations(graph: Any) -> None:
    """Drop the exporter's notes, which need IR version 10 and name the user's paths."""
    nodes = list(graph.all_nodes())
    outputs = [value for node in nodes for value in node.outputs]
    for part in (graph, *nodes, *outputs, *graph.inputs, *graph.initializers.values()):
        part.metadata_props.clear()


class Graph:
    """A graph in ONNX Runtime, which takes its inputs by position, as sherpa-onnx gives them."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(self._session.get_inputs(), inputs, strict=True)
        outputs = self._session.run(None, {x.name: np.ascontiguousarray(y) for x, y in pairs})
        return list(map(torch.from_numpy, outputs))


def quantize(path: Path) -> Path:
    """Write the graph at `path` again with int8 weights, and return the path of that."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # With one size of chunk the positions' codes are constants too, but no matrices.
    graph = onnx.load(path, load_external_data=False).graph
    stacks = {each.name for each in graph.initializer if len(each.dims) > 2}
    smaller = path.with_suffix(".int8.onnx")
    with _quiet():
        quantize_dynamic(
            path,
            smaller,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[each.name for each in graph.node if stacks & set(each.input)],
            per_channel=True,
            reduce_range=True,  # or sums overflow on x86 processors without VNNI
            weight_type=QuantType.QInt8,
            use_external_data_format=Path(f"{path}.data").exists(),
        )
    return smaller


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of much that concerns no model of ours."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def refusing_on_error(problem: str) -> Iterator[None]:
    """Turn an error of the exporter or the runtime into a refusal that names the `problem`."""
    try:
        yield
    except Exception as error:  # the exporter and the runtime raise all kinds
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0][:300]
        raise export_refusal(f"{problem} ({type(cause).__name__}: {first_line})") from error


def export_refusal(problem: str) -> Refused:
    """Return the refusal for a model that cannot be exported because of `problem`."""
    return Refused(
        f"This model cannot be carried over: {problem}. Its forward pass must not branch on "
        "lengths or values, or loop over them. Nothing has been written."
    )
