"""The parts of a conformer. In each, an utterance's output is independent of its batch."""

from asr_core.layers.attention import RelativeAttention
from asr_core.layers.convolution import ConvolutionModule
from asr_core.layers.decoder import AttentionDecoder
from asr_core.layers.dropout import Dropout
from asr_core.layers.feed_forward import FeedForward
from asr_core.layers.positions import padding_mask, relative_positions
from asr_core.layers.recompute import Recomputable
from asr_core.layers.speech_model import Encoding, SpeechModel
from asr_core.layers.subsampling import ConvSubsampling

__all__ = [
    "AttentionDecoder",
    "ConvSubsampling",
    "ConvolutionModule",
    "Dropout",
    "Encoding",
    "FeedForward",
    "Recomputable",
    "RelativeAttention",
    "SpeechModel",
    "padding_mask",
    "relative_positions",
]
