"""Importing the class or function that a setting names."""

import pkgutil
from collections.abc import Callable
from typing import Any

from asr_core.errors import Refused


def resolve_target(key: str, name: str) -> Callable[..., Any]:
    """Import the callable with the dotted `name`, or refuse the setting `key`.

    The recipe's folder is on Python's path, so its modules can be named too.
    """
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Refused(
            f"{key}={name} names nothing ({error}). Give a module and a name in it, with a dot "
            "between them. The module may be a file beside train.py."
        ) from error
    if not callable(found):
        raise Refused(f"{key}={name} is neither a class nor a function. Name one inside it.")
    return found
