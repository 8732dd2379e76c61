"""Caps on memory, what a batch costs, and how much of it has been found to fit."""
