"""Overrides as people type them, in a form that Hydra's grammar takes."""

import re
from collections.abc import Collection

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE = re.compile(r"(\+*[\w.]+=)(?:\[([^\[\]]*)\]|([^\[{'\"].*))")
_ITEM = re.compile(r"""\s*(?:('[^']*'|"[^"]*")|([^,]+?))\s*(?:,|\Z)""")


def with_quotes(argument: str) -> str:
    """Quote the values of an override that Hydra would reject for a ~, an accent or the like."""
    if not (match := _OVERRIDE.fullmatch(argument)) or _parses(argument):
        return argument
    key, listed, plain = match.groups()
    items = ",".join(
        quoted or QuotedString(bare, Quote.single).with_quotes()
        for quoted, bare in _ITEM.findall(listed or plain or "")
    )
    return key + (items if listed is None else f"[{items}]")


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
