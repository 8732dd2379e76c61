"""A CTC model as an ONNX graph, which is checked against torch before it is handed over."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_core import __version__, files
from asr_core.data.features import FeatureConfig
from asr_core.errors import Refused
from asr_core.inference.export.check import INPUTS, OUTPUTS, compare
from asr_core.layers import SpeechModel, lora, padding_mask, portable
from asr_core.oom import is_out_of_memory
from asr_core.tokenizer import Tokenizer

MODEL, QUANTIZED, TOKENS = "model.onnx", "model.int8.onnx", "tokens.txt"
_MOST_BYTES = 1900 << 20  # one file holds 2 GiB; a larger model has its weights beside it
# Rounding alone can move one frame of a large model by 0.005, so it is the mean that tells.
_MOST_MEAN, _MOST_IN_A_FRAME, _MOST_IN_INT8 = 1e-3, 0.05, 0.25


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise Refused(
            "--format onnx needs more packages. Run `pip install '.[onnx]'` in a checkout of "
            "asr-core, or `pip install onnx onnxruntime onnxscript`."
        )


def write_onnx(
    model: SpeechModel, features: FeatureConfig, tokenizer: Tokenizer, folder: Path, *, int8: bool
) -> str:
    """Return what the check has found."""
    if not model.has_ctc:
        raise Refused("This model has no CTC output, and the ONNX export needs one.")
    lora.merge_adapters(model)
    is_large = sum(each.nbytes for each in model.parameters()) > _MOST_BYTES
    with _explained("it cannot be written as ONNX"):
        program = _trace(_Deployed(model, features).eval(), features)
        program.save(folder / MODEL, external_data=is_large)
    with _explained("the ONNX graph fails"):
        gaps = compare(folder / MODEL, model, features)
    for seconds, gap in gaps.items():
        if gap.mean() > _MOST_MEAN or gap.max() > _MOST_IN_A_FRAME:
            raise _refusal(f"at {seconds:g} s the graph's probabilities are off by {gap.max():.2g}")
    found = f"From {min(gaps):g} to {max(gaps):g} s, its probabilities differ from torch's by "
    found += f"{_mean(gaps):.1g} on average."
    if int8:
        _quantize(folder, is_large)
        if (mean := _mean(compare(folder / QUANTIZED, model, features))) > _MOST_IN_INT8:
            raise Refused(f"In int8 the probabilities are off by {mean:.2g}. Export without it.")
        found += f" Those of {QUANTIZED} differ by {mean:.1g}."
    lines = (f"{piece} {token}\n" for token, piece in enumerate(tokenizer.pieces))
    files.write_text(folder / TOKENS, "".join(lines))
    return found


def _mean(gaps: dict[float, np.ndarray]) -> float:
    return float(np.concatenate([*gaps.values()]).mean())


class _Deployed(nn.Module):
    """Takes a padded batch of what any runtime has: plain log-mel features, or samples."""

    def __init__(self, model: SpeechModel, features: FeatureConfig) -> None:
        super().__init__()
        self.model, self._features = model, features

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        if self._features.kind == "waveform":
            x = x[:, :, None]
        padding = padding_mask(x_lens, x)[:, :, None]
        x = x.masked_fill(padding, 0.0)
        if self._features.normalize == "utterance":  # as `FeatureExtractor.normalized`
            frames = x_lens[:, None, None].clamp(min=1)
            x = (x - x.sum(1, keepdim=True) / frames).masked_fill(padding, 0.0)
            variance = x.square().sum((1, 2), keepdim=True) / (frames * x.size(2) - 1).clamp(min=1)
            x = x / variance.sqrt().clamp(min=1e-3)
        encoding = self.model(x, x_lens)
        return encoding.log_probs, encoding.lengths


def _trace(deployed: _Deployed, features: FeatureConfig) -> Any:
    """With two rows of unequal lengths, since a size of 1 would be taken for a constant."""
    time, bins = features.shape(2.03)
    x = torch.randn(2, time) if features.kind == "waveform" else torch.randn(2, time, bins)
    free = torch.export.Dim.DYNAMIC
    with portable.switched_on(), torch.no_grad(), _quiet():
        program: Any = torch.onnx.export(
            deployed,
            (x, torch.tensor([time, time // 2])),
            input_names=INPUTS,
            output_names=OUTPUTS,
            dynamic_shapes=({0: free, 1: free}, {0: free}),
            dynamo=True,
            verbose=False,
        )
    about = {"kind": features.kind, "sample_rate": features.sampling_rate, "feature_dim": bins}
    program.model.metadata_props.update({key: str(value) for key, value in about.items()})
    program.model.doc_string = f"A CTC model from asr-core {__version__}"
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the user's paths
    return program


def _quantize(folder: Path, is_large: bool) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with _quiet():
        quantize_dynamic(
            folder / MODEL,
            folder / QUANTIZED,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # or sums overflow on x86 processors without VNNI
            weight_type=QuantType.QInt8,
            use_external_data_format=is_large,
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of much that concerns no model of ours. The check is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the exporter and the runtime raise all kinds
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        cause = error.__cause__ or error
        said = str(cause).strip().partition("\n")[0][:300]
        raise _refusal(f"{problem} ({type(cause).__name__}: {said})") from error


def _refusal(problem: str) -> Refused:
    return Refused(
        f"This model cannot be carried over: {problem}. Its forward pass must not branch on "
        "lengths or values, or loop over them. Nothing has been written."
    )
