"""Transcribing whole recordings."""
