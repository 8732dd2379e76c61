"""Public names that are imported on first use."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package that shows names from the layers above it.

    Importing them with the package would be circular, since they are built from its parts.

    Args:
        package: The package's name, for the error about a name that it lacks.
        modules: The module that defines each name.
    """

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{modules[name]}:{name}")

    return get
