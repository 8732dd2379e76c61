"""Comparing ONNX graphs with the model that they were made from, at many lengths."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_core.audio import Samples
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.layers import Encoding
from asr_core.layers.transducer import get_transducer
from asr_core.models.heads.onnx.graphs import Graph
from asr_core.models.heads.onnx.modules import Online

# In seconds. The first is too short for any frame, and the second gives one or two.
BATCHES = ([0.01], [0.08], [0.93], [4.21, 0.01, 2.57], [7.04, 11.3], [30.0])
PADDING = -23.03  # sherpa-onnx's


@torch.no_grad()
def compare(
    paths: list[Path], model: nn.Module, features: FeatureConfig, online: Online | None
) -> dict[float, np.ndarray]:
    """Measure how the probabilities of ONNX graphs differ from those of their model.

    The graphs get padded batches, and torch gets each recording alone and whole.

    Args:
        paths: The one graph of a CTC model, or a transducer's encoder, decoder and joiner.
        model: The model that they were made from.
        features: Its features.
        online: The streaming encoder, if the graph takes a chunk at a time.

    Returns:
        For each length in seconds, each frame's total variation distance, which is at most 1.
    """
    encoder, *head = map(Graph, paths)
    normalizing = build_extractor(features)
    plain = build_extractor(replace(features, normalize="none"))
    errors = {}
    for batch in BATCHES:
        sounds = [plain(synthetic_speech(seconds, features.sampling_rate)) for seconds in batch]
        rows = [x[: plain.shape(seconds)[0]] for x, seconds in zip(sounds, batch, strict=True)]
        x = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        if features.kind == "waveform":
            x = x[:, :, 0]
        inputs = x, torch.tensor([len(row) for row in rows])
        outputs = _run_in_chunks(encoder, online, *inputs) if online else encoder(*inputs)
        for seconds, row, found, frames in zip(batch, rows, *outputs, strict=True):
            wanted = model(normalizing.normalize(row)[None], torch.tensor([len(row)]))
            if frames != wanted.lengths[0] and not online:
                raise ValueError(f"{seconds:g} s give {frames} frames, not {wanted.lengths[0]}")
            if frames:
                of_graphs, of_torch = _probabilities(found[:frames], head, wanted, model)
                errors[seconds] = distances(of_graphs, of_torch)
    return errors


def distances(first: Tensor, second: Tensor) -> np.ndarray:
    """Return each frame's total variation distance between two (frames, tokens) probabilities."""
    return ((first - second).abs().sum(1) / 2).nan_to_num(1.0).numpy()


def _run_in_chunks(encoder: Graph, online: Online, x: Tensor, lengths: Tensor) -> list[Tensor]:
    """Stream `x` through the graph. An unfinished last chunk is left out, as in sherpa-onnx."""
    states = [state for state, _ in online.empty_states(len(x)).values()]
    x = F.pad(x, (0, 0, 0, max(0, online.window - x.size(1))))
    found = []
    for start in range(0, x.size(1) - online.window + 1, online.stride):
        frames, *outputs = encoder(x[:, start : start + online.window], *states)
        states = online.next_states(outputs, torch.full_like(lengths, start + online.stride))
        found.append(frames)
    chunks = ((lengths - online.window) // online.stride + 1).clamp(min=0)
    return [torch.cat(found, 1), chunks * online.chunks.size]


def _probabilities(
    found: Tensor, graphs: list[Graph], wanted: Encoding, model: nn.Module
) -> tuple[Tensor, Tensor]:
    """Return the graphs' and torch's. A transducer's follow one made-up token for each frame."""
    head = get_transducer(model)
    if head is None:
        return found.exp(), wanted.log_probs[0, : len(found)].exp()
    tokens = torch.arange(1, len(found)) * 7 % head.joiner.output.out_features
    (contexts,) = head.decoder.contexts(tokens[None])
    (decoder, joiner) = graphs
    frames = head.joiner.from_encoder(wanted.hidden[0, : len(found)])
    of_torch = head.joiner(frames, head.predict(contexts))
    return joiner(found, *decoder(contexts))[0].softmax(1), of_torch.softmax(1)


@cache
def synthetic_speech(seconds: float, rate: int) -> Samples:
    """Return syllables of a voice with a gliding pitch, in faint noise."""
    random = np.random.default_rng(0)
    times = np.arange(round(seconds * rate)) / rate

    def wandering(per_second: float) -> np.ndarray:
        knots = random.random(2 + int(per_second * seconds))
        return np.interp(per_second * times, np.arange(len(knots)), knots)

    phase = 2 * np.pi * np.cumsum(90 + 130 * wandering(3)) / rate
    voice = sum(wandering(8) ** 4 * np.sin(n * phase) / n for n in range(1, 25))
    noise = random.normal(size=len(times))
    sound = 0.2 * wandering(5) ** 3 * voice + (0.03 * wandering(6) ** 8 + 0.001) * noise
    return sound.astype(np.float32)
