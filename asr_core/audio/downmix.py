"""FFmpeg's downmix of a channel layout to mono, as a weight for each channel."""

from functools import lru_cache

import av
import numpy as np

from asr_core.audio.samples import Weights

_VORBIS_ORDER = ("FL", "FC", "FR", "SL", "SR", "BL", "BR", "BC", "LFE")


@lru_cache(64)
def compute_weights(layout: str) -> Weights | None:
    """Return the weight of each channel of `layout`, which is a name of FFmpeg's such as `5.1`.

    The weights sum to 1, as those of `ffmpeg -ac 1` do for a WAV file, so the mix cannot clip. The
    result is None for mono, stereo and channels without positions, which are averaged.
    """
    try:
        names = _channel_names(layout)
        if len(names) <= 2 or any(name.startswith(("NONE", "AMBI", "UNK")) for name in names):
            return None
        # One impulse in each channel comes out as that channel's weight.
        impulses = np.eye(len(names), dtype=np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(impulses, "flt", layout)
        frame.rate = 16_000
        resampler = av.AudioResampler("flt", "mono")
        mixed = [*resampler.resample(frame), *resampler.resample(None)]
    except MemoryError:
        raise
    except (av.FFmpegError, ValueError):  # FFmpeg mixes no layout that is lopsided or has no front.
        return None
    weights = np.concatenate([each.to_ndarray()[0] for each in mixed])
    return tuple((weights / weights.sum()).tolist())


def compute_vorbis_weights(layout: str) -> Weights | None:
    """Return the weights of `layout` for an Ogg file, which libsndfile reads in Vorbis order."""
    weights = compute_weights(layout)
    if weights is None:
        return None
    by_name = dict(zip(_channel_names(layout), weights, strict=True))
    return tuple(by_name[name] for name in _VORBIS_ORDER if name in by_name)


def _channel_names(layout: str) -> list[str]:
    return [channel.name for channel in av.AudioLayout(layout).channels]
