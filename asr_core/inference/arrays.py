"""Converting the samples that a caller passes in Python to floats from -1 to 1."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from asr_core.errors import Refused

_MAX_CHANNELS = 64
_FULL_SCALE_16 = 2**15
_MAX_FLOAT_PEAK = 16.0  # Gain and lossy codecs take samples past 1, but not this far.
_MIN_BYTE_CHECK_SAMPLES = 256  # A shorter stretch of 16-bit samples may look like bytes.


def validate_rate(rate: object) -> int:
    """Return the sampling `rate` of an array as an int, or refuse one that is no whole number."""
    if isinstance(rate, int | float | np.integer | np.floating) and rate > 1 and rate % 1 == 0:
        return int(rate)
    raise Refused(f"Samples need a sampling_rate in Hz, such as 16000. It is {rate!r}.")


def as_channels(audio: ArrayLike, *, is_piece: bool = False) -> np.ndarray:
    """Convert `audio` of (time,) or (time, channels) to floats of (channels, time).

    Integers of up to 32 bits have the full scale of their type. A list of ints, 64-bit integers and
    large whole floats are 16-bit samples. With `is_piece`, for a piece of a stream, the scale never
    depends on the values, since a quiet piece would be judged otherwise than a loud one.
    """
    samples = _as_array(audio)
    if not (samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= _MAX_CHANNELS)):
        raise Refused(
            f"Samples must be (time,) or (time, channels), and these are {samples.shape}. "
            "Transpose (channels, time) with `.T`."
        )
    if samples.dtype.kind == "f":
        samples = _from_floats(samples, is_piece)
    elif samples.dtype.itemsize == 8:
        samples = _from_16_bit_values(samples)
    else:
        samples = _from_integers(samples, is_piece)
    return np.atleast_2d(samples.T)


def require_finite(samples: np.ndarray) -> None:
    """Refuse `samples` that hold a NaN or an infinity."""
    if not np.isfinite(samples).all():
        raise Refused("The audio has samples that are not finite. Restore or convert it.")


def _as_array(audio: ArrayLike) -> np.ndarray:
    if isinstance(audio, bytes | bytearray):
        raise Refused(
            "Bytes do not say how wide their samples are. For 16-bit PCM, pass "
            "numpy.frombuffer(content, 'int16'). For the contents of a file, pass its path."
        )
    if isinstance(audio, torch.Tensor):
        tensor = audio.float() if audio.dtype == torch.bfloat16 else audio
        audio = tensor.numpy(force=True)
    try:
        samples = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Refused(f"The samples do not make an array: {error}") from error
    if samples.dtype.kind not in "fiu":
        raise Refused(
            f"Audio must be a path, or samples of floats or integers. This {type(audio).__name__} "
            f"has the dtype {samples.dtype}."
        )
    return samples


def _from_floats(samples: np.ndarray, is_piece: bool) -> np.ndarray:
    require_finite(samples)
    peak = _peak(samples)
    if peak <= _MAX_FLOAT_PEAK:
        return samples
    if not is_piece and np.array_equal(samples, samples.round()):
        return _from_16_bit_values(samples)
    raise Refused(
        f"Float samples must be from -1 to 1, and these reach {peak:g}. "
        "Divide 16-bit values by 32768."
    )


def _from_16_bit_values(samples: np.ndarray) -> np.ndarray:
    peak = _peak(samples)
    if peak > _FULL_SCALE_16:
        raise Refused(
            f"Whole numbers in a list, or as {samples.dtype}, are taken for 16-bit samples, but "
            f"these reach {peak:.0f}. Divide them by their full scale, to floats from -1 to 1."
        )
    is_like_bytes = samples.size >= _MIN_BYTE_CHECK_SAMPLES and samples.min() >= 0 and peak <= 255
    if is_like_bytes and samples.mean() > 96 and samples.std() > 4:
        raise Refused(
            "The samples are all from 0 to 255, so they seem to be bytes. Pass 8-bit samples as "
            "uint8, and 16-bit PCM as numpy.frombuffer(content, 'int16')."
        )
    return samples.astype(np.float32) / _FULL_SCALE_16


def _from_integers(samples: np.ndarray, is_piece: bool) -> np.ndarray:
    full_scale = 2.0 ** (8 * samples.dtype.itemsize - 1)
    if samples.dtype.kind == "u":  # Silence is in the middle of the range.
        return samples / full_scale - 1
    # Samples that have been widened from 16 or 24 bits end in zeros.
    if samples.dtype.itemsize == 4 and _peak(samples) <= _FULL_SCALE_16 and (samples % 256).any():
        if not is_piece:
            return _from_16_bit_values(samples)
        if _peak(samples) > _FULL_SCALE_16 / 32:
            raise Refused(
                "These int32 samples seem to hold 16-bit values, which would be inaudible. "
                "Pass them as int16, or pass floats from -1 to 1."
            )
    return samples / full_scale


def _peak(samples: np.ndarray) -> float:
    return max(float(samples.max(initial=0)), -float(samples.min(initial=0)))
