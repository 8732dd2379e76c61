"""The guards against loops and invented text."""

import math
import zlib
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.decoding import Hypothesis
from asr_core.models.whisper.features import DECIBELS
from asr_core.tokenizer import FIRST_PIECE

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION = 2.4
_MIN_LOG_PROB = -1.0
_MAX_NO_SPEECH = 0.6
_MAX_INVENTED_TOKENS = 8  # Whisper may be fairly sure of so short a phrase in silence.
# In blocks of 200 ms and 8 bins, noise stays within about 3 dB of its median, and speech does not.
_BLOCK_FRAMES = 20
_BLOCK_BINS = 8
_STEADY_DECIBELS = 4.5
_EDGE_FRAMES = 3  # These reach beyond the audio.


def is_steady(features: Tensor) -> bool:
    """Return whether the (time, bins) `features` are of silence, or of noise that never changes.

    This needs no model, and some models never say that they hear no speech.
    """
    inner = features[_EDGE_FRAMES:-_EDGE_FRAMES].float()
    if len(inner) < 2 * _BLOCK_FRAMES:
        return bool(features.amax() == features.amin())
    bins = _BLOCK_BINS * features.size(1) // 80
    levels = DECIBELS * F.avg_pool2d(inner[None], (_BLOCK_FRAMES, bins), (1, bins))[0]
    return bool((levels - levels.median(0).values).abs().amax() < _STEADY_DECIBELS)


def guard(
    first: Hypothesis, sample: Callable[[float], Hypothesis], codec: WhisperCodec
) -> Hypothesis | None:
    """Return the hypothesis to keep for a window, or None if it has no speech.

    Args:
        first: The result of greedy or beam search. It stays unless it loops or is unlikely.
        sample: Draws another at a given temperature.
        codec: The model's tokens.
    """
    if _is_invented(first, codec):
        return None
    tried = [first]
    for temperature in _TEMPERATURES:
        if not _loops(tried[-1], codec) and tried[-1].mean_log_prob >= _MIN_LOG_PROB:
            break
        tried.append(sample(temperature))
    without_loops = [each for each in tried if not _loops(each, codec)]
    if without_loops:
        return max(without_loops, key=lambda each: each.mean_log_prob)
    return min(tried, key=lambda each: _compression(each, codec))


def _is_invented(hypothesis: Hypothesis, codec: WhisperCodec) -> bool:
    """Return whether the model has heard no speech, and is less sure of what it has written."""
    if hypothesis.no_speech <= _MAX_NO_SPEECH:
        return False
    is_short = len(hypothesis.tokens) <= _MAX_INVENTED_TOKENS
    needed = math.log(hypothesis.no_speech) if is_short else _MIN_LOG_PROB
    return hypothesis.mean_log_prob < needed or _loops(hypothesis, codec)


def _loops(hypothesis: Hypothesis, codec: WhisperCodec) -> bool:
    return not hypothesis.has_ended or _compression(hypothesis, codec) > _MAX_COMPRESSION


def _compression(hypothesis: Hypothesis, codec: WhisperCodec) -> float:
    text = codec.decode([x + FIRST_PIECE for x in hypothesis.tokens if x < codec.end]).encode()
    return len(text) / len(zlib.compress(text))
