"""Changing a function from outside, for the rest of this process's life."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original function, and then the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def after(owner: type, name: str, watcher: Callable[[Any, Any], object]) -> None:
    """`watcher` is given the object whose method has returned, and the result."""

    def wrapper(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        watcher(self, result)
        return result

    around(owner, name, wrapper)
