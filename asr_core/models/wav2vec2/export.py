"""A model of the wav2vec 2.0 family as a `transformers` folder."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from asr_core.errors import Refused
from asr_core.models import hub, lora
from asr_core.models.interfaces import ExportRequest
from asr_core.models.wav2vec2 import pretrained
from asr_core.storage import files
from asr_core.tokenizer import BLANK, FIRST_PIECE, SOS_EOS, WORD_START, Tokenizer


def write_for_transformers(model: Any, request: ExportRequest) -> str:
    """Write the `WaveformModel` `model` as `request` says, and name the classes that read it."""
    import transformers

    config = model.wav2vec2.config
    has_head = hasattr(model, "ctc_output")
    config.name_or_path = ""
    setattr(config, hub.EXPORT_SETTINGS, _export_settings(model, request))
    normalizes_features = request.extractor.config.normalize == "utterance"
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=model.sampling_rate,
        do_normalize=model.description["normalize"] or normalizes_features,
        return_attention_mask=config.feat_extract_norm == "layer",
    )
    parts = [extractor]
    if has_head:
        parts.append(_convert_tokenizer(request.require_tokenizer(), config))
    name = pretrained.PretrainedSource(model.description).class_prefix + (
        "ForCTC" if has_head else "ForPreTraining"
    )
    parts.append(_to_transformers(model, getattr(transformers, name)))
    for part in parts:
        part.save_pretrained(request.folder)
    return f"{name} and Wav2Vec2{'Processor' if has_head else 'FeatureExtractor'}"


def _export_settings(model: Any, request: ExportRequest) -> dict[str, Any]:
    """Return what transformers has no setting for, and we need to use the export like its run."""
    settings: dict[str, Any] = {"text": asdict(request.text)}
    if request.tokenizer:
        settings["leading_space"] = request.tokenizer.has_leading_space
    if "variance_floor" in model.description:
        settings["variance_floor"] = model.description["variance_floor"]
    return settings


def _to_transformers(model: Any, model_class: Any) -> Any:
    lora.merge_adapters(model.wav2vec2)
    with torch.device("meta"):
        converted = model_class(model.wav2vec2.config)
    tensors = {
        pretrained.to_transformers_name(name, converted): x
        for name, x in model.state_dict().items()
    }
    converted.load_state_dict(tensors, assign=True)
    return converted


def _convert_tokenizer(tokenizer: Tokenizer, config: Any) -> Any:
    """Return `tokenizer` as one of transformers, and put its vocabulary into `config`."""
    import transformers

    pieces = tokenizer.pieces[FIRST_PIECE:]
    if any(WORD_START in piece[1:] or (piece[1:] and piece[0] == WORD_START) for piece in pieces):
        raise Refused("transformers has no word pieces for CTC. Train with tokenizer.kind=char.")
    space = " " if "|" in pieces else "|"
    tokens = ["<pad>", "<s>", "<unk>", *(space if x == WORD_START else x for x in pieces)]
    end = "</s>" if "</s>" in tokens else None
    config.vocab_size = len(tokens)
    config.pad_token_id = BLANK
    config.bos_token_id = SOS_EOS
    config.eos_token_id = tokens.index(end) if end else None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "vocab.json")
        files.write_json(path, {token: row for row, token in enumerate(tokens)})
        return transformers.Wav2Vec2CTCTokenizer(path, eos_token=end, word_delimiter_token=space)
