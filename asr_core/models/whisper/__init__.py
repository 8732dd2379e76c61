"""Whisper of any size: fine-tuning without the cost of its padding, decoding and export."""

from asr_core.models.whisper.config import WhisperConfig, with_joining
from asr_core.models.whisper.loss import WhisperLoss

__all__ = ["WhisperConfig", "WhisperLoss", "with_joining"]
