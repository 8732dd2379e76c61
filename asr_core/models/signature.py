"""A few numbers that stand for what a model's code and settings compute.

The model is run on the CPU with seeded weights and a seeded input. So its signature holds for any
weights and any device, and shows a change that a model's first weights would hide.
"""

import logging
import math
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_core.checkpoint.tensors import model_tensors
from asr_core.features.extractor import BuiltInExtractor, FeatureExtractor
from asr_core.layers import AttentionDecoder, Encoding
from asr_core.layers.probing import PROBE_STEP
from asr_core.layers.streaming import can_stream, get_chunking
from asr_core.layers.transducer import get_transducer
from asr_core.models.base import SpeechModel
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)

Signature = dict[str, list[float]]  # by the part of the model

FEATURES = "features"  # the part that only a family's own extractor has

_SECONDS = (2.0, 1.3)  # the second utterance is padded
_TOKENS = [[1, 2, 2, 1], [2, 1, 1, 2]]
_NOISE_LENGTH = 65_521  # a prime, so that no two rows of a matrix are the same
_DIRECTIONS = 8  # each output is projected on so many
_TOLERANCE = 2e-4  # rounding in float32 stays below a tenth of this


def compute_signature(model: SpeechModel, extractor: FeatureExtractor) -> Signature:
    """Compute the signature of `model`, on noise in the shape that `extractor` gives.

    This overwrites the model's weights. A model that takes no such input has no parts of its own.
    """
    was_training = model.training
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _seed_weights(model)
        model.calm_random_weights()
        model.eval()
        model.set_step(PROBE_STEP)
        try:
            parts = dict(_compute_parts(model, extractor))
        except Exception as error:  # a recipe's `forward` may take other arguments
            if is_out_of_memory(error):
                raise
            log.debug(f"The model has no signature: {error!r}")
            parts = {}
    model.train(was_training)
    parts |= feature_signature(extractor)
    return {name: numbers for name, numbers in parts.items() if all(map(math.isfinite, numbers))}


def feature_signature(extractor: FeatureExtractor) -> Signature:
    """Return what stands for the code of `extractor`. The settings say all of a built-in one."""
    if isinstance(extractor, BuiltInExtractor):
        return {}
    audio = 0.1 * _noise("audio", extractor.config.sampling_rate)
    return {FEATURES: _project(extractor(audio.numpy()))}


def differing_parts(first: Signature, second: Signature) -> list[str]:
    """Return the names of the parts in which the signatures `first` and `second` differ.

    A part that only one of them has is passed over, unless it is the features.
    """
    parts = [name for name in first if name in second and not _agree(first[name], second[name])]
    if (FEATURES in first) != (FEATURES in second):
        parts.append(FEATURES)
    return parts


def _agree(first: list[float], second: list[float]) -> bool:
    return math.dist(first, second) <= _TOLERANCE * math.hypot(*first)


def _compute_parts(
    model: SpeechModel, extractor: FeatureExtractor
) -> Iterator[tuple[str, list[float]]]:
    frames, bins = extractor.shape(_SECONDS[0])
    lengths = torch.tensor([extractor.shape(seconds)[0] for seconds in _SECONDS])
    features = _noise("features", len(lengths) * frames * bins).view(-1, frames, bins)
    features[1, lengths[1] :] = 0
    output = model(features.to(next(model.parameters()).dtype), lengths)
    if not isinstance(output, Encoding):
        for number, tensor in enumerate(_float_tensors(output)):
            yield f"output {number + 1}", _project(tensor)
        return
    is_speech = torch.arange(output.hidden.size(1)) < output.lengths[:, None]
    yield "encoder", _project(output.hidden[is_speech])
    yield "CTC output", _project(output.log_probs[is_speech])
    tokens = torch.tensor(_TOKENS)
    decoder = getattr(model, "decoder", None)
    if isinstance(decoder, AttentionDecoder):
        yield "attention decoder", _project(decoder(tokens, output))
    transducer = get_transducer(model)
    if transducer:
        predicted = transducer.predict(transducer.decoder.contexts(tokens))
        encoded = transducer.joiner.from_encoder(output.hidden[:, :1])
        yield "transducer", _project(transducer.joiner(encoded, predicted))
    if can_stream(model):
        chunking = get_chunking(model)
        yield "left context", [chunking.for_decoding(chunking.chunk_ms[0]).left]


def _float_tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, dict | list | tuple):
        for each in output.values() if isinstance(output, dict) else output:
            yield from _float_tensors(each)


def _seed_weights(model: SpeechModel) -> None:
    """Fill the weights with noise, in sizes that keep each layer's output as large as its input."""
    for name, tensor in model_tensors(model).items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        noise = _noise(name, tensor.numel()).view(tensor.shape)
        if tensor.dim() > 1:
            tensor.copy_(noise.div_(tensor[0].numel() ** 0.5))
        else:  # a bias, or else a scale or a variance
            tensor.copy_(noise.mul_(0.1).add_(0 if "bias" in name else 1))


def _project(tensor: Tensor) -> list[float]:
    """Reduce `tensor` to its mean, and its projections on a few fixed directions.

    The mean counts separately, since that of log-probabilities would drown the rest.
    """
    values = tensor.flatten().double().nan_to_num(nan=math.nan, posinf=0, neginf=0)
    centred = (values - values.mean()) / math.sqrt(len(values))
    directions = (_noise(f"direction {n}", len(values)).double() for n in range(_DIRECTIONS))
    return [float(values.mean()), *(float(centred @ each) for each in directions)]


def _noise(name: str, count: int) -> Tensor:
    start = zlib.crc32(name.encode()) % _NOISE_LENGTH
    places = np.arange(min(count, _NOISE_LENGTH)) - start  # A negative one counts from the end.
    return torch.from_numpy(np.resize(_normal_numbers()[places], count))


@cache
def _normal_numbers() -> np.ndarray:
    """Return a fixed table of noise. RandomState draws the same in every release of numpy."""
    return np.random.RandomState(0).standard_normal(_NOISE_LENGTH).astype(np.float32)
