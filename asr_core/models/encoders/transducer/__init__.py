"""Parakeet's RNN-T and TDT models."""
