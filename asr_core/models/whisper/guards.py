"""The guards against loops and invented text."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.decoding import Hypothesis
from asr_core.models.whisper.features import DECIBELS

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# A loop repeats a phrase so often, and for so many tokens. Whisper's own test, whether zlib shrinks
# the text 2.4 times, also takes strings of digits for loops, and scripts with three bytes a letter.
_LOOP_REPEATS = 4
_LOOP_TOKENS = 24
_MIN_LOG_PROB = -1.0
_MAX_NO_SPEECH = 0.6
_MAX_INVENTED_TOKENS = 8  # Whisper may be fairly sure of so short a phrase in silence.
# In blocks of 200 ms and 8 bins, noise stays within 3.5 dB of its median, and speech does not.
_BLOCK_FRAMES = 20
_BLOCK_BINS = 8
_STEADY_DECIBELS = 3.5
_EDGE_FRAMES = 3  # These reach beyond the audio.


def is_steady(features: Tensor) -> bool:
    """Return whether the (time, bins) `features` are of silence, or of noise that never changes.

    This needs no model, and some models never say that they hear no speech.
    """
    inner = features[_EDGE_FRAMES:-_EDGE_FRAMES].float()
    if len(inner) < 2 * _BLOCK_FRAMES:
        return bool(features.amax() == features.amin())
    bins = _BLOCK_BINS * features.size(1) // 80
    power = 10 ** (DECIBELS / 10 * (inner - inner.median(0).values))  # of each bin, over its usual
    levels = 10 * F.avg_pool2d(power[None], (_BLOCK_FRAMES, bins), (1, bins))[0].log10()
    return bool((levels - levels.median(0).values).abs().amax() < _STEADY_DECIBELS)


def guard(
    first: Hypothesis,
    sample: Callable[[float], Hypothesis],
    codec: WhisperCodec,
    may_overflow: bool,
) -> Hypothesis | None:
    """Return the hypothesis to keep for a window, or None if it has no speech.

    Args:
        first: The result of greedy or beam search. It stays unless it loops or is unlikely.
        sample: Draws another at a given temperature.
        codec: The model's tokens.
        may_overflow: Whether real speech may have more tokens than the search was allowed.
    """
    if _is_invented(first, codec):
        return None
    if may_overflow and not first.has_ended and _find_loop(first.tokens, codec) is None:
        return replace(first, overflows=True)
    tried = [first]
    for temperature in _TEMPERATURES:
        if not _loops(tried[-1], codec) and tried[-1].mean_score >= _MIN_LOG_PROB:
            break
        tried.append(sample(temperature))
    usable = [each for each in tried if not _loops(each, codec)]
    usable = usable or [each for each in tried if each.has_ended]  # It may really be repeated.
    if usable:
        return max(usable, key=lambda each: each.mean_score)
    return replace(first, tokens=first.tokens[: _find_loop(first.tokens, codec)])


def _is_invented(hypothesis: Hypothesis, codec: WhisperCodec) -> bool:
    """Return whether the model has heard no speech, and is less sure of what it has written."""
    if hypothesis.no_speech <= _MAX_NO_SPEECH:
        return False
    is_short = len(hypothesis.tokens) <= _MAX_INVENTED_TOKENS
    needed = math.log(hypothesis.no_speech) if is_short else _MIN_LOG_PROB
    return hypothesis.mean_score < needed or _loops(hypothesis, codec)


def _loops(hypothesis: Hypothesis, codec: WhisperCodec) -> bool:
    return not hypothesis.has_ended or _find_loop(hypothesis.tokens, codec) is not None


def _find_loop(tokens: list[int], codec: WhisperCodec) -> int | None:
    """Return the place in `tokens` at which a loop first repeats itself, if they have one."""
    places = [place for place, token in enumerate(tokens) if token < codec.end]
    text = [tokens[place] for place in places]
    for period in range(1, len(text) // _LOOP_REPEATS + 1):
        repeated = 0
        for index in range(period, len(text)):
            repeated = repeated + 1 if text[index] == text[index - period] else 0
            if period + repeated >= max(_LOOP_REPEATS * period, _LOOP_TOKENS):
                return places[index + 1 - repeated]
    return None
