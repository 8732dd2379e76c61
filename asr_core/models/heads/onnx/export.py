"""A model as ONNX graphs, which are checked against torch before they are handed over."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import BuiltInExtractor, build_extractor
from asr_core.layers import Transducer
from asr_core.layers.streaming import choose_chunks, get_chunking
from asr_core.layers.transducer import get_transducer
from asr_core.models import lora
from asr_core.models.heads.onnx.check import compare
from asr_core.models.heads.onnx.graphs import (
    export_refusal,
    quantize,
    refusing_on_error,
    write_graph,
)
from asr_core.models.heads.onnx.modules import ConformerOnline, Decoder, Offline, Online
from asr_core.models.heads.streaming import require_streaming_matches
from asr_core.models.interfaces import ExportRequest
from asr_core.storage import files
from asr_core.tokenizer import Tokenizer

# Rounding alone can move one frame of a large model by 0.005, so it is the mean that tells.
_MAX_MEAN_ERROR = 1e-3
_MAX_FRAME_ERROR = 0.05
_MAX_INT8_ERROR = 0.25


def write_onnx(
    model: nn.Module,
    request: ExportRequest,
    model_type: str = "conformer",
    online_class: type[Online] = ConformerOnline,
) -> str:
    """Write the graphs of a model, and check them against torch.

    Args:
        model: The model.
        request: What to write, and where.
        model_type: sherpa-onnx's name for the encoder of an offline transducer.
        online_class: The encoder's form for a stream.

    Returns:
        What loads them, and by how much they differ from torch.
    """
    tokenizer = request.require_tokenizer()
    extractor = request.extractor
    features = extractor.config
    folder = request.folder
    chunk_ms = request.chunk_ms
    lora.merge_adapters(model)
    head = get_transducer(model)
    online = None
    if not (head or model.has_ctc):
        raise Refused("This model has no CTC output or transducer, and the ONNX export needs one.")
    if not isinstance(extractor, BuiltInExtractor):
        raise Refused(
            f"This model takes the features of {type(extractor).__name__}, which no ONNX runtime "
            "computes. Choose the format plain."
        )
    names = ("encoder", "decoder", "joiner") if head else ("model",)
    paths = [folder / f"{name}.onnx" for name in names]
    if chunk_ms is None:
        _write_offline(paths[0], model, features, model_type)
    elif head or online_class.takes_ctc:
        chunks = get_chunking(model).for_decoding(chunk_ms)
        require_streaming_matches(model, extractor, chunks)
        choose_chunks(model, chunk_ms)
        online = online_class(model, features.num_bins, chunks)
        _write_online(paths[0], online, features)
    else:
        raise Refused("Only a transducer is exported for streaming. Leave --chunk-ms out.")
    if head:
        _write_head(*paths[1:], head=head)
        scored = zip(tokenizer.pieces, tokenizer.scores, strict=True)
        vocabulary = "".join(f"{piece}\t{score:g}\n" for piece, score in scored)
        files.write_text(folder / "bpe.vocab", vocabulary)
    write_tokens(folder, tokenizer)
    summary = verify(paths, lambda graphs: compare(graphs, model, features, online), request.int8)
    return f"{_describe_loader(model, features, chunk_ms)}. {summary}"


def write_tokens(folder: Path, tokenizer: Tokenizer) -> None:
    """Write the tokens.txt of `tokenizer` into `folder`."""
    lines = (f"{piece} {token}\n" for token, piece in enumerate(tokenizer.pieces))
    files.write_text(folder / "tokens.txt", "".join(lines))


def verify(
    paths: list[Path], measure: Callable[[list[Path]], dict[float, np.ndarray]], int8: bool
) -> str:
    """Refuse graphs that differ from torch, and say by how much they do.

    Args:
        paths: The graphs.
        measure: Takes such graphs, and returns their errors as `compare` does.
        int8: Whether to write quantised graphs as well, which are verified too.
    """
    with refusing_on_error("the ONNX graph fails"):
        summary = _require_agreement(measure(paths))
    if int8:
        mean = _mean_error(measure(list(map(quantize, paths))))
        if mean > _MAX_INT8_ERROR:
            raise Refused(f"In int8 the probabilities are off by {mean:.2g}. Export without it.")
        summary += f" Those of {'*' if paths[1:] else 'model'}.int8.onnx differ by {mean:.1g}."
    return summary


def _describe_loader(model: nn.Module, features: FeatureConfig, chunk_ms: int | None) -> str:
    """Name the call that runs the graphs."""
    if features.kind == "waveform":
        return f"ONNX Runtime, with samples at {features.sampling_rate} Hz"
    kind = "OnlineRecognizer" if chunk_ms else "OfflineRecognizer"
    method = "OnlineRecognizer.from_zipformer2_ctc" if chunk_ms else "from_zipformer_ctc"
    if get_transducer(model):
        method = f"{kind}.from_transducer"
    settings = f"sample_rate={features.sampling_rate}, feature_dim={features.num_bins}"
    return f"sherpa-onnx's {method}({settings})"


def _require_agreement(errors: dict[float, np.ndarray]) -> str:
    for seconds, error in errors.items():
        if error.mean() > _MAX_MEAN_ERROR or error.max() > _MAX_FRAME_ERROR:
            raise export_refusal(
                f"at {seconds:g} s the graph's probabilities are off by {error.max():.2g}"
            )
    return (
        f"From {min(errors):g} to {max(errors):g} s, its probabilities differ from torch's by "
        f"{_mean_error(errors):.1g} on average."
    )


def _mean_error(errors: dict[float, np.ndarray]) -> float:
    return float(np.concatenate([*errors.values()]).mean())


def _feature_metadata(features: FeatureConfig) -> dict[str, object]:
    bins = build_extractor(features).shape(1)[1]
    return {"kind": features.kind, "sample_rate": features.sampling_rate, "feature_dim": bins}


def _write_offline(path: Path, model: nn.Module, features: FeatureConfig, model_type: str) -> None:
    time, bins = build_extractor(features).shape(2.03)
    x = torch.randn(2, time) if features.kind == "waveform" else torch.randn(2, time, bins)
    inputs = {"x": (x, [0, 1]), "x_lens": (torch.tensor([time, time // 2]), [0])}
    outputs = ["log_probs", "log_probs_len"]
    metadata = _feature_metadata(features)
    if get_transducer(model):
        outputs = ["encoder_out", "encoder_out_lens"]
        metadata["model_type"] = model_type
    write_graph(path, Offline(model, features), inputs, outputs, metadata)


def _write_online(path: Path, online: Online, features: FeatureConfig) -> None:
    batch = 3
    x = torch.randn(batch, online.window, features.num_bins)
    inputs = {"x": (x, [0]), **online.empty_states(batch)}
    output = "encoder_out" if get_transducer(online.model) else "log_probs"
    metadata = _feature_metadata(features) | online.metadata()
    metadata |= {"T": online.window, "decode_chunk_len": online.stride}
    write_graph(path, online, inputs, [output, *online.output_names()], metadata)


def _write_head(decoder: Path, joiner: Path, *, head: Transducer) -> None:
    (vocab_size, dim) = head.joiner.output.weight.shape
    context = head.decoder.context
    inputs = {"y": (torch.tensor([head.decoder.start] * 3), [0])}
    metadata = {"vocab_size": vocab_size, "context_size": context}
    write_graph(decoder, Decoder(head), inputs, ["decoder_out"], metadata)
    inputs = {name: (torch.randn(3, dim), [0]) for name in ("encoder_out", "decoder_out")}
    write_graph(joiner, head.joiner, inputs, ["logit"], {"joiner_dim": dim})
