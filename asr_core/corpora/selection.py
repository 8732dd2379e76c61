"""The part of a manifest that is read, and the names that corpora give their splits."""

import re
from pathlib import Path, PurePath
from typing import NamedTuple

SPLITS = ("train", "dev", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class Selection(NamedTuple):
    """A manifest's file or folder, and the subset that is read if it lists a whole corpus."""

    path: Path
    subset: str | None = None


def find_split(path: PurePath) -> str | None:
    """Return the split that the relative `path` is named after. Its last such word counts."""
    words = re.findall("[a-z]+", str(path).lower())
    return next((_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), None)
