"""From a command line to running ranks.

Only this package knows Hydra.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asr_core.launcher.main import launch

__all__ = ["launch"]


def __getattr__(name: str) -> Any:
    """Import `launch` on first use, as the process that watches a sweep's job needs no torch."""
    if name not in __all__:
        raise AttributeError(name)
    from asr_core.launcher.main import launch

    return launch
