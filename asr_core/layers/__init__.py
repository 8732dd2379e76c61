"""The parts of a model. In each, an utterance's output is independent of its batch.

Recipes also import the base class and the pretrained models from here. Those are defined in
`asr_core.models`, from which the library itself imports them.
"""

from typing import TYPE_CHECKING

from asr_core.layers.attention import RelativeAttention
from asr_core.layers.convolution import ConvolutionModule
from asr_core.layers.decoder import AttentionDecoder
from asr_core.layers.dropout import Dropout
from asr_core.layers.encoding import Encoding
from asr_core.layers.feed_forward import FeedForward
from asr_core.layers.freezing import freeze
from asr_core.layers.positions import padding_mask, relative_positions
from asr_core.layers.recompute import Recomputable
from asr_core.layers.streaming import Chunking, Chunks
from asr_core.layers.subsampling import ConvSubsampling
from asr_core.layers.transducer import Joiner, StatelessDecoder, Transducer
from asr_core.system.lazy import lazy_exports

if TYPE_CHECKING:
    from asr_core.models.base import SpeechModel
    from asr_core.models.config import ModelConfig
    from asr_core.models.encoders.ctc import Wav2Vec2
    from asr_core.models.encoders.heads import pretrained_tokenizer
    from asr_core.models.encoders.pretraining.model import PretrainingConfig, PretrainingModel
    from asr_core.models.hub import require_transformers
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "SpeechModel": "asr_core.models.base",
            "ModelConfig": "asr_core.models.config",
            "Wav2Vec2": "asr_core.models.encoders.ctc",
            "pretrained_tokenizer": "asr_core.models.encoders.heads",
            "require_transformers": "asr_core.models.hub",
            "PretrainingConfig": "asr_core.models.encoders.pretraining.model",
            "PretrainingModel": "asr_core.models.encoders.pretraining.model",
        },
    )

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
