"""Losses. Each is a sum over the batch, so a batch cut in pieces gives the same gradient."""

from asr_core.losses.ctc import ctc_loss
from asr_core.losses.label_smoothing import attention_loss
from asr_core.losses.loss import Loss

__all__ = ["Loss", "attention_loss", "ctc_loss"]
