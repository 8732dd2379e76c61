"""Cutting audio of any length into the windows that a model takes."""

from asr_core.inference.windows.cutting import Window, cut_again, windows

__all__ = ["Window", "cut_again", "windows"]
