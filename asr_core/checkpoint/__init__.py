"""Checkpoints: their format, their folder, and what a start takes from them."""
