"""Parakeet CTC as an ONNX graph in NeMo's form, for which sherpa-onnx computes the features."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr_core.errors import Refused
from asr_core.features.config import FRAMES_PER_SECOND
from asr_core.features.extractor import FeatureExtractor
from asr_core.layers.positions import padding_mask
from asr_core.models import lora
from asr_core.models.base import SpeechModel
from asr_core.models.heads.onnx.check import BATCHES, PADDING, distances, synthetic_speech
from asr_core.models.heads.onnx.export import verify, write_tokens
from asr_core.models.heads.onnx.graphs import Graph, write_graph
from asr_core.models.interfaces import ExportRequest


class _NemoCtc(nn.Module):
    """The model over normalised features as (batch, bins, time), with any value as padding."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio_signal: Tensor, length: Tensor) -> Tensor:
        x = audio_signal.mT
        return self.model(x.masked_fill(padding_mask(length, x)[:, :, None], 0.0), length).log_probs


def write_for_sherpa(model: SpeechModel, request: ExportRequest) -> str:
    """Write `model` as `request` says, check it against torch, and name what loads it."""
    if request.chunk_ms is not None:
        raise Refused("Parakeet is not a streaming model. Leave --chunk-ms out.")
    tokenizer = request.require_tokenizer()
    extractor = request.extractor
    lora.merge_adapters(model)
    time, bins = extractor.shape(2.03)
    inputs = {
        "audio_signal": (torch.randn(2, bins, time), [0, 2]),
        "length": (torch.tensor([time, time // 2]), [0]),
    }
    metadata = {
        "model_type": "EncDecCTCModelBPE",
        "vocab_size": len(tokenizer),
        "normalize_type": "per_feature",
        "subsampling_factor": round(model.frame_seconds * FRAMES_PER_SECOND),
    }
    path = request.folder / "model.onnx"
    write_graph(path, _NemoCtc(model), inputs, ["logprobs"], metadata)
    write_tokens(request.folder, tokenizer)
    summary = verify([path], partial(_compare, model, extractor), request.int8)
    settings = f"sample_rate={model.sampling_rate}, feature_dim={bins}"
    return f"sherpa-onnx's from_nemo_ctc({settings}). {summary}"


@torch.no_grad()
def _compare(
    model: SpeechModel, extractor: FeatureExtractor, paths: list[Path]
) -> dict[float, np.ndarray]:
    """Give the graph padded batches and torch each recording alone, as `check.compare` does."""
    graph = Graph(paths[0])
    errors = {}
    for batch in BATCHES:
        rows = [extractor(synthetic_speech(x, extractor.config.sampling_rate)) for x in batch]
        padded = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        (outputs,) = graph(padded.mT, torch.tensor([len(row) for row in rows]))
        for seconds, row, found in zip(batch, rows, outputs, strict=True):
            wanted = model(row[None], torch.tensor([len(row)]))
            frames = int(wanted.lengths[0])
            errors[seconds] = distances(found[:frames].exp(), wanted.log_probs[0, :frames].exp())
    return errors
