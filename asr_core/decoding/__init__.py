"""Searches, language models and error rates."""
