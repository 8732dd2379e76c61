"""Losses. Each is a sum over the batch, so a batch cut in pieces gives the same gradient.

Recipes also import the objective of wav2vec 2.0 from here, which is defined beside that model.
"""

from typing import TYPE_CHECKING

from asr_core.lattices.install import require_k2
from asr_core.losses.consistency import consistency_loss
from asr_core.losses.ctc import ctc_loss
from asr_core.losses.label_smoothing import attention_loss
from asr_core.losses.loss import Loss, Metric
from asr_core.losses.mmi import MmiLoss
from asr_core.losses.transducer import transducer_loss
from asr_core.system.lazy import lazy_exports

if TYPE_CHECKING:
    from asr_core.models.encoders.pretraining.codebook import CodeUsage
    from asr_core.models.encoders.pretraining.contrastive import ContrastiveConfig, contrastive_loss
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "CodeUsage": "asr_core.models.encoders.pretraining.codebook",
            "ContrastiveConfig": "asr_core.models.encoders.pretraining.contrastive",
            "contrastive_loss": "asr_core.models.encoders.pretraining.contrastive",
        },
    )

__all__ = [
    "CodeUsage",
    "ContrastiveConfig",
    "Loss",
    "Metric",
    "MmiLoss",
    "attention_loss",
    "consistency_loss",
    "contrastive_loss",
    "ctc_loss",
    "require_k2",
    "transducer_loss",
]
