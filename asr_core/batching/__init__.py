"""Cutting a rank's share into micro-batches that fit: cost, budget, preflight and recovery."""
