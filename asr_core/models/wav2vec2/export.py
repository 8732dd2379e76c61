"""A model of the wav2vec 2.0 family as a `transformers` folder."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from asr_core.errors import Refused
from asr_core.models import lora
from asr_core.models.interfaces import ExportRequest
from asr_core.models.wav2vec2 import hub, pretrained
from asr_core.storage import files
from asr_core.tokenizer import BLANK, FIRST_PIECE, SOS_EOS, WORD_START, Tokenizer


def write_for_transformers(ours: Any, request: ExportRequest) -> str:
    """Write `ours`, a `WaveformModel`. Return the names of the classes that read it."""
    import transformers

    config = ours.wav2vec2.config
    has_head = hasattr(ours, "ctc_output")
    config.name_or_path = ""
    setattr(config, hub.OWN_SETTINGS, _own_settings(ours, request))
    normalizes_features = request.extractor.config.normalize == "utterance"
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=ours.sampling_rate,
        do_normalize=ours.description["normalize"] or normalizes_features,
        return_attention_mask=config.feat_extract_norm == "layer",
    )
    parts = [extractor]
    if has_head:
        parts.append(_tokenizer(request.require_tokenizer(), config))
    name = pretrained.Source(ours.description).family + ("ForCTC" if has_head else "ForPreTraining")
    parts.append(_as_theirs(ours, getattr(transformers, name)))
    for part in parts:
        part.save_pretrained(request.folder)
    return f"{name} and Wav2Vec2{'Processor' if has_head else 'FeatureExtractor'}"


def _own_settings(ours: Any, request: ExportRequest) -> dict[str, Any]:
    """Return what transformers has no setting for, and we need to use the export like its run."""
    settings: dict[str, Any] = {"text": asdict(request.text)}
    if request.tokenizer:
        settings["leading_space"] = request.tokenizer.has_leading_space
    if "variance_floor" in ours.description:
        settings["variance_floor"] = ours.description["variance_floor"]
    return settings


def _as_theirs(ours: Any, kind: Any) -> Any:
    lora.merge_adapters(ours.wav2vec2)
    with torch.device("meta"):
        theirs = kind(ours.wav2vec2.config)
    tensors = {pretrained.their_name(name, theirs): x for name, x in ours.state_dict().items()}
    theirs.load_state_dict(tensors, assign=True)
    return theirs


def _tokenizer(ours: Tokenizer, config: Any) -> Any:
    """This also puts the vocabulary into `config`."""
    import transformers

    pieces = ours.pieces[FIRST_PIECE:]
    if any(WORD_START in piece[1:] or (piece[1:] and piece[0] == WORD_START) for piece in pieces):
        raise Refused("transformers has no word pieces for CTC. Train with tokenizer.kind=char.")
    space = " " if "|" in pieces else "|"
    tokens = ["<pad>", "<s>", "<unk>", *(space if x == WORD_START else x for x in pieces)]
    end = "</s>" if "</s>" in tokens else None
    config.vocab_size, config.pad_token_id, config.bos_token_id = len(tokens), BLANK, SOS_EOS
    config.eos_token_id = tokens.index(end) if end else None
    with tempfile.TemporaryDirectory() as scratch:
        files.write_json(path := Path(scratch, "vocab.json"), {x: n for n, x in enumerate(tokens)})
        return transformers.Wav2Vec2CTCTokenizer(path, eos_token=end, word_delimiter_token=space)
