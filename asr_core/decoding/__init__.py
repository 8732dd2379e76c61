"""Searches: from a model's output to text."""
