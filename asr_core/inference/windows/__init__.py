"""Cutting audio of any length into the windows that a model takes."""

from asr_core.inference.windows.cutting import Window, split_window, windows

__all__ = ["Window", "split_window", "windows"]
