"""Overrides as people type them, in a form that Hydra's grammar takes."""

import os
import re
from collections.abc import Collection

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE = re.compile(r"(\+*[\w.]+=)(?:\[([^\[\]]*)\]|([^\[{'\"].*))")
_PATTERN = re.compile(r"(\+*text\.remove=)(.+)", re.DOTALL)
_ITEM = re.compile(r"""\s*(?:('[^']*'|"[^"]*")|([^,]+?))\s*(?:,|\Z)""")


def with_quotes(argument: str) -> str:
    """Quote the values of an override that Hydra would reject for a ~, an accent or the like.

    A regular expression is quoted whole, since Hydra would take its backslashes for its own.
    """
    if match := _PATTERN.fullmatch(argument):
        key, pattern = match.groups()
        is_quoted = pattern.startswith(("'", '"')) and _parses(argument)
        if is_quoted or pattern == "null":
            return argument
        return key + QuotedString(pattern, Quote.single).with_quotes()
    if not (match := _OVERRIDE.fullmatch(argument)):
        return argument
    key, listed, plain = match.groups()
    items = _ITEM.findall(listed or plain or "")
    if _parses(argument) and not any(_is_a_folders_name(quoted[1:-1] or x) for quoted, x in items):
        return argument
    values = ",".join(_quoted(*item) for item in items)
    return key + (values if listed is None else f"[{values}]")


def escaped(text: str) -> str:
    """So that OmegaConf takes a `${` as it stands."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quoted(quoted: str, bare: str) -> str:
    if _is_a_folders_name(text := quoted[1:-1] or bare):
        return QuotedString(escaped(text), Quote.single).with_quotes()
    return quoted or QuotedString(bare, Quote.single).with_quotes()


def _is_a_folders_name(value: str) -> bool:
    """Whether a `${...}` in it is part of a path that exists, and so no interpolation."""
    start = re.match(r".*\$\{[^/]*", value)
    return start is not None and os.path.exists(os.path.expanduser(start[0]))


def with_pluses(argument: str, dicts: Collection[str]) -> str:
    """Hydra wants `++` before a key that its defaults lack, as all in `optim.args` are."""
    key = argument.partition("=")[0]
    return f"++{argument}" if any(f"{key}.".startswith(f"{each}.") for each in dicts) else argument


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
