"""The ways in which a command ends early with a message instead of a traceback."""

import sys
from collections.abc import Collection


class Ended(Exception):
    """A foreseen end. `status` goes to `status.json`, and `exit_code` to the shell."""

    status = "failed"
    exit_code = 1


class Failed(Ended):
    """The run cannot go on, and the message holds the diagnosis."""


class Refused(Ended):
    """The config, the data or a checkpoint is unusable. The message names cause and remedy."""

    status = "refused"
    exit_code = 2


class Stopped(Ended):
    """The run is unfinished, and the same command continues it."""

    status = "stopped"
    exit_code = 75


BY_STATUS: dict[str, type[Ended]] = {kind.status: kind for kind in (Failed, Refused, Stopped)}


def require_linux() -> None:
    if sys.platform != "linux":
        raise Refused(
            f"asr-core needs Linux, not {sys.platform}: use a container or a virtual machine."
        )


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key` unless `holds`; `expected` completes "it must be ..."."""
    if not holds:
        raise Refused(f"{key}={value} is not allowed: it must be {expected}.")


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def require_positive(section: str, config: object, *names: str) -> None:
    """Refuse each named field that is neither None nor a finite number above zero."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"{section}.{name}", value, "above 0")


def require_fraction(section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(0 <= value < 1, f"{section}.{name}", value, "from 0 to below 1")


def require_not_negative(section: str, config: object, *names: str) -> None:
    """Refuse each named field that is neither None nor a finite number from zero up."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < float("inf"), f"{section}.{name}", value, "0 or more")
