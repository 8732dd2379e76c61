"""Overrides as people type them, in a form that Hydra's grammar takes."""

import os
import re
from collections.abc import Collection

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE = re.compile(r"(\+*[\w.]+=)(?:\[([^\[\]]*)\]|([^\[{'\"].*))")
_REGEX_OVERRIDE = re.compile(r"(\+*text\.remove=)(.+)", re.DOTALL)
_ITEM = re.compile(r"""\s*(?:('[^']*'|"[^"]*")|([^,]+?))\s*(?:,|\Z)""")


def add_quotes(argument: str) -> str:
    """Quote the values in `argument` if Hydra would reject them for a ~, an accent or the like.

    A regular expression is quoted as one value, since Hydra would interpret its backslashes.
    """
    if match := _REGEX_OVERRIDE.fullmatch(argument):
        key, pattern = match.groups()
        is_quoted = pattern.startswith(("'", '"')) and _parses(argument)
        if is_quoted or pattern == "null":
            return argument
        return key + QuotedString(pattern, Quote.single).with_quotes()
    match = _OVERRIDE.fullmatch(argument)
    if not match:
        return argument
    key, listed, plain = match.groups()
    items = _ITEM.findall(listed or plain or "")
    has_literal_path = any(_is_literal_path(quoted[1:-1] or bare) for quoted, bare in items)
    if _parses(argument) and not has_literal_path:
        return argument
    values = ",".join(_quote(quoted, bare) for quoted, bare in items)
    return key + (values if listed is None else f"[{values}]")


def escape_interpolations(text: str) -> str:
    """Escape each `${` in `text`, so that OmegaConf takes it literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quote(quoted: str, bare: str) -> str:
    """Return a value in quotes. It was typed either `quoted` or `bare`, and the other is ""."""
    text = quoted[1:-1] or bare
    if _is_literal_path(text):
        return QuotedString(escape_interpolations(text), Quote.single).with_quotes()
    return quoted or QuotedString(bare, Quote.single).with_quotes()


def _is_literal_path(value: str) -> bool:
    """Return whether a `${...}` in `value` is part of an existing path, and no interpolation."""
    start = re.match(r".*\$\{[^/]*", value)
    return start is not None and os.path.exists(os.path.expanduser(start[0]))


def add_pluses(argument: str, dict_keys: Collection[str]) -> str:
    """Put `++` before an `argument` for an entry of one of `dict_keys`, such as optim.args.

    Hydra demands that for any key that its defaults lack.
    """
    key = argument.partition("=")[0]
    is_in_dict = any(f"{key}.".startswith(f"{name}.") for name in dict_keys)
    return f"++{argument}" if is_in_dict else argument


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
