"""Handing a model on: as a checkpoint of weights alone, for transformers, or as ONNX."""

from pathlib import Path

from asr_core import files
from asr_core.checkpoint.average import write_weights
from asr_core.checkpoint.publishing import describe_needed_paths
from asr_core.checkpoint.source import load_model
from asr_core.checkpoint.tensors import model_tensors, uses_average
from asr_core.data.features import FeatureConfig
from asr_core.errors import Refused, require_choice
from asr_core.inference.export.graphs import require_onnx
from asr_core.inference.export.hugging_face import write_for_transformers
from asr_core.inference.export.onnx import loader_for, write_onnx
from asr_core.inference.loading import TransformersModel, find_model
from asr_core.layers.waveform_model import WaveformModel
from asr_core.stored.fairseq import FairseqFile


def export_model(
    model: str | Path,
    folder: str | Path,
    *,
    format: str | None = None,
    int8: bool = False,
    chunk_ms: int | None = None,
    trust_code: bool = False,
    weights: str | None = None,
) -> str:
    """Write `folder` whole or not at all, and return a few sentences on what it holds.

    The default `format` is transformers for the wav2vec 2.0 family, and plain for all others.
    With `chunk_ms`, the ONNX graphs are those of a streaming transducer.
    """
    folder = Path(folder).expanduser()
    if format is not None:
        require_choice("format", format, ("plain", "transformers", "onnx"))
    if format == "onnx":
        require_onnx()
    elif int8:
        raise Refused("Only ONNX models are written in int8. Add --format onnx.")
    elif chunk_ms is not None:
        raise Refused("Only ONNX models are written for one size of chunk. Add --format onnx.")
    files.require_unused(folder)
    source = find_model(model)
    if isinstance(source, TransformersModel):
        if format != "onnx":
            raise Refused(f"{source.name} is a model for transformers already. Add --format onnx.")
        ours, tokenizer, _, features = source.load(trust_code=trust_code, weights=weights)
        files.make_folder(folder.absolute().parent, "the folder")
        with files.adding_to(folder.resolve()) as partial:
            checked = write_onnx(ours, features, tokenizer, partial, int8=int8, chunk_ms=chunk_ms)
        return f"Wrote {source.name} to {folder}, for {loader_for(ours, features, None)}. {checked}"
    checkpoint = source.checkpoint
    if format == "plain" and isinstance(checkpoint, FairseqFile):
        raise Refused(f"{checkpoint} is fairseq's. Choose the format transformers or onnx.")
    loaded = load_model(checkpoint, trust_code=trust_code, weights=weights).eval()
    format = format or ("transformers" if isinstance(loaded, WaveformModel) else "plain")
    files.make_folder(folder.absolute().parent, "the folder")
    is_ema = uses_average(checkpoint, weights)
    what = "the moving average at step" if is_ema else "step"
    done = f"Wrote {what} {checkpoint.step} to {folder}"
    if format == "plain":
        write_weights(checkpoint, model_tensors(loaded), folder.resolve(), is_ema=is_ema)
        return f"{done}, without optimizer state.{describe_needed_paths(checkpoint)}"
    with files.adding_to(folder.resolve()) as partial:
        if format == "transformers":
            return (
                f"{done}, for transformers' {write_for_transformers(loaded, checkpoint, partial)}."
            )
        features = FeatureConfig(**checkpoint.config["features"])
        tokenizer = checkpoint.tokenizer
        checked = write_onnx(loaded, features, tokenizer, partial, int8=int8, chunk_ms=chunk_ms)
    return f"{done}, for {loader_for(loaded, features, chunk_ms)}. {checked}"
