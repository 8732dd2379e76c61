"""Recognising what a user has named in place of a checkpoint, so that a refusal can say so."""

import os
from pathlib import Path

from asr_core.checkpoint.format import MODEL, STATE

_TRANSFORMERS_CONFIG = "config.json"
_TRANSFORMERS_FILES = (_TRANSFORMERS_CONFIG, MODEL, "pytorch_model.bin")


def is_ours(folder: str | Path) -> bool:
    """Return whether `folder` is a checkpoint or a run."""
    folder = Path(folder).expanduser()
    return os.path.exists(folder / STATE) or os.path.exists(folder / "checkpoints")


def transformers_folder(path: Path) -> Path | None:
    """Return the folder of `save_pretrained` that `path` is, or whose main file it is."""
    folder = path.parent if path.name in _TRANSFORMERS_FILES and path.is_file() else path
    has_config = os.path.exists(folder / _TRANSFORMERS_CONFIG)
    if has_config and not is_ours(folder) and not _is_onnx(folder) and not _is_ctranslate2(folder):
        return folder
    return None


def describe(path: Path) -> str:
    """Return a sentence or two on what `path` is, given that it holds no checkpoint."""
    if not os.path.exists(path):
        return "There is no such file or folder."
    if transformers_folder(path):
        return (
            "That is a model for transformers, which model.pretrained, `asr transcribe`, "
            "`asr align`, `asr audit` and `asr export` take."
        )
    if _is_onnx(path):
        return "That is an ONNX export, which runs in sherpa-onnx or ONNX Runtime."
    if _is_ctranslate2(path):
        return "That is an export for faster-whisper. Name the model that it was made from."
    if path.suffix == ".pt" or (path / "pretrained.pt").exists():
        return (
            "That is another toolkit's checkpoint. model.pretrained and `asr transcribe` take "
            "fairseq's wav2vec 2.0, and icefall's Zipformer with +exp=zipformer."
        )
    if not path.is_dir():
        return "That is a single file, and a checkpoint is a folder."
    if (path / MODEL).exists():
        return (
            f"That folder has weights, but neither our {STATE} nor transformers' "
            f"{_TRANSFORMERS_CONFIG} to say what model they are for."
        )
    names = sorted(each.name for each in path.glob("*"))
    if not names:
        return "That folder is empty."
    more = " and more" if len(names) > 3 else ""
    return f"That folder holds {', '.join(names[:3])}{more}."


def _is_ctranslate2(path: Path) -> bool:
    return os.path.exists(path / "model.bin") and not _has_torch_weights(path)


def _is_onnx(path: Path) -> bool:
    """An ONNX model may have a config.json beside it, but it has no weights for torch."""
    if not path.is_dir():
        return path.suffix == ".onnx"
    return any(path.glob("*.onnx")) and not _has_torch_weights(path)


def _has_torch_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
