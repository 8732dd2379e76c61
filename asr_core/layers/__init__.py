"""The parts of a conformer. In each, an utterance's output is independent of its batch."""

from asr_core.layers.attention import RelativeAttention
from asr_core.layers.config import ModelConfig
from asr_core.layers.convolution import ConvolutionModule
from asr_core.layers.decoder import AttentionDecoder
from asr_core.layers.dropout import Dropout
from asr_core.layers.feed_forward import FeedForward
from asr_core.layers.freezing import freeze
from asr_core.layers.positions import padding_mask, relative_positions
from asr_core.layers.pretrained import pretrained_tokenizer, require_transformers
from asr_core.layers.pretraining import PretrainingConfig, PretrainingModel
from asr_core.layers.recompute import Recomputable
from asr_core.layers.speech_model import Encoding, SpeechModel
from asr_core.layers.streaming import Chunking, Chunks
from asr_core.layers.subsampling import ConvSubsampling
from asr_core.layers.transducer import Joiner, StatelessDecoder, Transducer
from asr_core.layers.wav2vec2 import Wav2Vec2

__all__ = [
    "AttentionDecoder",
    "Chunking",
    "Chunks",
    "ConvSubsampling",
    "ConvolutionModule",
    "Dropout",
    "Encoding",
    "FeedForward",
    "Joiner",
    "ModelConfig",
    "PretrainingConfig",
    "PretrainingModel",
    "Recomputable",
    "RelativeAttention",
    "SpeechModel",
    "StatelessDecoder",
    "Transducer",
    "Wav2Vec2",
    "freeze",
    "padding_mask",
    "pretrained_tokenizer",
    "relative_positions",
    "require_transformers",
]
