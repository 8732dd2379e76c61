"""Exporting a model: as a checkpoint of weights alone, or for another runtime."""

import importlib.util
from pathlib import Path

from asr_core.checkpoint.average import write_weights
from asr_core.checkpoint.format import ImportedCheckpoint
from asr_core.checkpoint.publishing import describe_needed_paths
from asr_core.checkpoint.tensors import model_tensors, uses_average
from asr_core.errors import Refused, require_choice
from asr_core.models.interfaces import ExportRequest
from asr_core.models.loading import IcefallModel, StoredModel, find_model
from asr_core.storage import files

_CONVERSIONS = ("onnx", "faster-whisper")  # A model for transformers can be exported in these too.


def export_model(
    model: str | Path,
    folder: str | Path,
    *,
    format: str | None = None,
    int8: bool = False,
    chunk_ms: int | None = None,
    trust_code: bool = False,
    weights: str | None = None,
    language: str | None = None,
) -> str:
    """Export a model atomically, and return a few sentences on what was written.

    Args:
        model: A checkpoint, an average, a run, a model for transformers, or icefall's Zipformer.
        folder: The folder to write, which must be new or empty.
        format: "plain", "transformers", "onnx" or "faster-whisper". By default the model chooses.
        int8: Whether to write quantised ONNX graphs as well.
        chunk_ms: The chunk size of a streaming ONNX model. Without it the model is an offline one.
        trust_code: Whether to run the `model.py` in a checkpoint although no release has it.
        weights: "raw", or "ema" for the moving average, which is the default if there is one.
        language: The language to export, for a model of MMS's that has several.
    """
    folder = Path(folder).expanduser()
    if format is not None:
        require_choice("format", format, ("plain", "transformers", *_CONVERSIONS))
    if format == "onnx":
        _require_onnx()
    elif int8:
        raise Refused("Only ONNX models are written in int8. Add --format onnx.")
    elif chunk_ms is not None:
        raise Refused("Only ONNX models are written for one size of chunk. Add --format onnx.")
    files.require_unused(folder)
    source = find_model(model)
    checkpoint = source.checkpoint if isinstance(source, StoredModel) else None
    if checkpoint is None and format not in _CONVERSIONS:
        if isinstance(source, IcefallModel):
            raise Refused(f"{source.name} is icefall's. Add --format onnx.")
        raise Refused(
            f"{source.name} is a model for transformers already. Add --format onnx, or for Whisper "
            "--format faster-whisper."
        )
    if format == "plain" and isinstance(checkpoint, ImportedCheckpoint):
        raise Refused(
            f"{checkpoint} is {checkpoint.toolkit}'s. Choose the format transformers or onnx."
        )
    loaded = source.load(trust_code=trust_code, weights=weights, language=language)
    format = format or loaded.model.default_export_format
    files.make_folder(folder.absolute().parent, "the folder")
    description = source.name
    if checkpoint is not None:
        is_ema = uses_average(checkpoint, weights)
        description = f"step {checkpoint.step}"
        if is_ema:
            description = f"the moving average at {description}"
        if format == "plain":
            write_weights(checkpoint, model_tensors(loaded.model), folder.resolve(), is_ema=is_ema)
            needed_paths = describe_needed_paths(checkpoint)
            return f"Wrote {description} to {folder}, without optimizer state.{needed_paths}"
    with files.add_files_to(folder.resolve()) as staging:
        request = ExportRequest(
            format,
            staging,
            source.name,
            loaded.extractor,
            loaded.tokenizer,
            loaded.text,
            int8=int8,
            chunk_ms=chunk_ms,
        )
        loader = loaded.model.export(request)
    return f"Wrote {description} to {folder}, for {loader}"


def _require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise Refused(
            "--format onnx needs more packages. Run `pip install '.[onnx]'` in a checkout of "
            "asr-core, or `pip install onnx onnxruntime onnxscript`."
        )
