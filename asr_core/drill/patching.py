"""Wrapping a function from outside, for the rest of the process's life.

The trainer has no hooks for faults, so the drill and the tests inject theirs with these.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function `name` of `owner` with `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def before(owner: object, name: str, callback: Callable[..., object]) -> None:
    """Call `callback` with the positional arguments before each call of `name` of `owner`."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        callback(*args)
        return original(*args, **kwargs)

    around(owner, name, wrapper)


def after(owner: type, name: str, callback: Callable[[Any, Any], object]) -> None:
    """Call `callback(instance, result)` after each call of the method `name` of `owner`."""

    def wrapper(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        callback(self, result)
        return result

    around(owner, name, wrapper)
