"""The ways in which a command ends early with a message instead of a traceback."""

import sys
from collections.abc import Collection


class Ended(Exception):
    """A foreseen end of a command, which prints its message without a traceback.

    `status` goes to `status.json`, and `exit_code` to the shell.
    """

    status = "failed"
    exit_code = 1

    def as_plain(self) -> "Ended":
        """Return a copy with the status and the message alone, which any process can unpickle."""
        return BY_STATUS[self.status](str(self))


class Failed(Ended):
    """The end of a run that cannot go on. The message holds the diagnosis."""


class Refused(Ended):
    """The refusal of an unusable config, data set or checkpoint, with its cause and remedy."""

    status = "refused"
    exit_code = 2


class Stopped(Ended):
    """The end of a run that is unfinished, and that the same command continues."""

    status = "stopped"
    exit_code = 75


BY_STATUS: dict[str, type[Ended]] = {kind.status: kind for kind in (Failed, Refused, Stopped)}


def require_linux() -> None:
    """Refuse to run on any system but Linux."""
    if sys.platform != "linux":
        raise Refused(
            f"asr-core needs Linux, not {sys.platform}: use a container or a virtual machine."
        )


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Raise `Refused` for a setting unless a condition is true.

    Args:
        holds: The condition.
        key: The setting's name, as the user writes it.
        value: The setting's value, for the message.
        expected: The words that complete "it must be ...".
    """
    if not holds:
        raise Refused(f"{key}={value} is not allowed: it must be {expected}.")


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    """Raise `Refused` for a setting that is none of its choices.

    Args:
        key: The setting's name, as the user writes it.
        value: The setting's value.
        choices: The values that are allowed.
    """
    require(value in choices, key, value, "one of " + ", ".join(choices))


def require_positive(section: str, config: object, *names: str) -> None:
    """Raise `Refused` for a field that is neither None nor a finite number above zero.

    Args:
        section: The config's name, which comes before a field's in the message.
        config: The object that has the fields.
        *names: The fields to check.
    """
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"{section}.{name}", value, "above 0")


def require_fraction(section: str, config: object, *names: str) -> None:
    """Raise `Refused` for a field that is not from 0 to below 1.

    Args:
        section: The config's name, which comes before a field's in the message.
        config: The object that has the fields.
        *names: The fields to check.
    """
    for name in names:
        value = getattr(config, name)
        require(0 <= value < 1, f"{section}.{name}", value, "from 0 to below 1")


def require_not_negative(section: str, config: object, *names: str) -> None:
    """Raise `Refused` for a field that is neither None nor a finite number from zero up.

    Args:
        section: The config's name, which comes before a field's in the message.
        config: The object that has the fields.
        *names: The fields to check.
    """
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < float("inf"), f"{section}.{name}", value, "0 or more")
