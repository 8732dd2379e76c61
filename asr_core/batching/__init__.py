"""Gradient accumulation: cutting a rank's share into micro-batches that fit its memory."""
