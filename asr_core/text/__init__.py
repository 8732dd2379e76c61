"""Transcripts in any language: their case, their punctuation, and what counts as a word."""

from asr_core.text.config import TextConfig

__all__ = ["TextConfig"]
