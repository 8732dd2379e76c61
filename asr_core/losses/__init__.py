"""Losses. Each is a sum over the batch, so a batch cut in pieces gives the same gradient."""

from asr_core.lattices.install import require_k2
from asr_core.losses.codebook import CodeUsage
from asr_core.losses.consistency import consistency_loss
from asr_core.losses.contrastive import ContrastiveConfig, contrastive_loss
from asr_core.losses.ctc import ctc_loss
from asr_core.losses.label_smoothing import attention_loss
from asr_core.losses.loss import Loss, Metric
from asr_core.losses.mmi import MmiLoss
from asr_core.losses.transducer import transducer_loss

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
