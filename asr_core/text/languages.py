"""Languages as manifests name them."""

import re
from functools import cache, lru_cache

_TAG = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]+)*")


@lru_cache(1024)
def language_code(language: str) -> str | None:
    """Return the short code of `language`, or None if it names no language.

    For example, tr, tr-TR, tr_TR, tur and Turkish all give `tr`.
    """
    language = str(language).strip().lower()
    if match := _TAG.fullmatch(language):
        return _load_codes().get(match[1], match[1])
    return _load_codes().get(language)


@cache
def _load_codes() -> dict[str, str]:
    """Return the Unicode CLDR's codes by English name, and by former or longer code."""
    from babel.core import Locale, get_global

    names = {name.lower(): code for code, name in Locale("en").languages.items()}
    found = {name: code for name, code in names.items() if len(name) > 3}
    found |= get_global("language_aliases")
    return {name: code.partition("_")[0] for name, code in found.items()}
