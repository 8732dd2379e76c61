"""A model of the wav2vec 2.0 family as a `transformers` folder."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from asr_core import files
from asr_core.errors import Refused
from asr_core.layers import SpeechModel, Wav2Vec2, hub, lora, pretrained
from asr_core.layers.waveform_model import WaveformModel
from asr_core.stored.format import Checkpoint
from asr_core.tokenizer import BLANK, FIRST_PIECE, SOS_EOS, WORD_START, TextConfig, Tokenizer


def write_for_transformers(ours: SpeechModel, checkpoint: Checkpoint, folder: Path) -> str:
    """Return the names of the classes that read it."""
    if not isinstance(ours, WaveformModel):
        raise Refused(f"{checkpoint} is no wav2vec 2.0 model. Choose the format plain or onnx.")
    import transformers

    config, has_head = ours.wav2vec2.config, isinstance(ours, Wav2Vec2)
    config.name_or_path = ""
    setattr(config, hub.OWN_SETTINGS, _own_settings(ours, checkpoint))
    normalizes_features = checkpoint.config["features"]["normalize"] == "utterance"
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=ours.sampling_rate,
        do_normalize=ours.description["normalize"] or normalizes_features,
        return_attention_mask=config.feat_extract_norm == "layer",
    )
    parts = [extractor, _tokenizer(checkpoint.tokenizer, config)] if has_head else [extractor]
    name = pretrained.Source(ours.description).family + ("ForCTC" if has_head else "ForPreTraining")
    parts.append(_as_theirs(ours, getattr(transformers, name)))
    for part in parts:
        part.save_pretrained(folder)
    return f"{name} and Wav2Vec2{'Processor' if has_head else 'FeatureExtractor'}"


def _own_settings(ours: WaveformModel, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what transformers has no setting for, and we need to use the export like its run."""
    settings: dict[str, Any] = {"text": asdict(TextConfig(**checkpoint.config["text"]))}
    if checkpoint.pieces:
        settings["leading_space"] = checkpoint.tokenizer.has_leading_space
    if "variance_floor" in ours.description:
        settings["variance_floor"] = ours.description["variance_floor"]
    return settings


def _as_theirs(ours: WaveformModel, kind: Any) -> Any:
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
