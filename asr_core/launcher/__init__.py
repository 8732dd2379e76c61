"""From a command line to running ranks. Only this package knows Hydra."""

from asr_core.launcher.launch import launch

__all__ = ["launch"]
