"""Languages as manifests name them."""

import re
from functools import cache, lru_cache

_TAG = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]{1,8})*")


@lru_cache(1024)
def code_of(language: str) -> str | None:
    """`tr` for tr, tr-TR, tr_TR, tur and Turkish; None for what names no language."""
    language = str(language).strip().lower()
    if match := _TAG.fullmatch(language):
        return _codes().get(match[1], match[1])
    return _codes().get(language)


@cache
def _codes() -> dict[str, str]:
    """By English name and by former or longer code, from the Unicode CLDR."""
    from babel.core import Locale, get_global

    names = {name.lower(): code for code, name in Locale("en").languages.items()}
    found = {name: code for name, code in names.items() if len(name) > 3}
    found |= get_global("language_aliases")
    return {name: code.partition("_")[0] for name, code in found.items()}
