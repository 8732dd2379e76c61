"""Comparing an ONNX graph with the model that it was made from, at many lengths."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from asr_core.audio import Samples
from asr_core.data.features import FeatureConfig, FeatureExtractor
from asr_core.layers import SpeechModel

INPUTS, OUTPUTS = ["x", "x_lens"], ["log_probs", "log_probs_len"]
# In seconds. The first is too short for any frame, and the second gives one or two.
_BATCHES = ([0.01], [0.08], [0.93], [4.21, 0.01, 2.57], [7.04, 11.3], [30.0])
_PADDING = -23.03  # sherpa-onnx's


@torch.no_grad()
def compare(path: Path, model: SpeechModel, features: FeatureConfig) -> dict[float, np.ndarray]:
    """For each length, how each frame's probabilities differ: half the sum, so at most 1.

    The graph gets padded batches, and torch each recording alone.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    own, plain = FeatureExtractor(features), FeatureExtractor(replace(features, normalize="none"))
    gaps = {}
    for batch in _BATCHES:
        sounds = [plain(_babble(seconds, features.sampling_rate)) for seconds in batch]
        rows = [x[: features.shape(seconds)[0]] for x, seconds in zip(sounds, batch, strict=True)]
        x = pad_sequence(rows, batch_first=True, padding_value=_PADDING)
        inputs = x[:, :, 0] if features.kind == "waveform" else x, torch.tensor([*map(len, rows)])
        outputs = session.run(OUTPUTS, {k: v.numpy() for k, v in zip(INPUTS, inputs, strict=True)})
        for seconds, row, log_probs, frames in zip(batch, rows, *outputs, strict=True):
            wanted = model(own.normalized(row)[None], torch.tensor([len(row)]))
            if frames != wanted.lengths[0]:
                raise ValueError(f"{seconds:g} s give {frames} frames, not {wanted.lengths[0]}")
            theirs, ours = np.exp(log_probs[:frames]), wanted.log_probs[0, :frames].exp().numpy()
            if frames:
                gaps[seconds] = np.nan_to_num(np.abs(theirs - ours).sum(-1) / 2, nan=1.0)
    return gaps


def _babble(seconds: float, rate: int) -> Samples:
    """Syllables of a voice with a gliding pitch, in faint noise."""
    random, times = np.random.default_rng(0), np.arange(round(seconds * rate)) / rate

    def wandering(per_second: float) -> np.ndarray:
        knots = random.random(2 + int(per_second * seconds))
        return np.interp(per_second * times, np.arange(len(knots)), knots)

    phase = 2 * np.pi * np.cumsum(90 + 130 * wandering(3)) / rate
    voice = sum(wandering(8) ** 4 * np.sin(n * phase) / n for n in range(1, 25))
    noise = random.normal(size=len(times))
    sound = 0.2 * wandering(5) ** 3 * voice + (0.03 * wandering(6) ** 8 + 0.001) * noise
    return sound.astype(np.float32)
