"""Where a tracker is, which its environment variables say and a run remembers."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from asr_core.storage import files

_CREDENTIALS = re.compile(r"//[^/\s]*@")


def keep_destination(memo: Path, variables: Sequence[str]) -> None:
    """Give those `variables` that this start lacks their values in `memo`, and store them all."""
    earlier = files.read_json_or(memo, {})
    for name in variables:
        if name in earlier:
            os.environ.setdefault(name, earlier[name])
    values = {x: without_credentials(os.environ[x]) for x in variables if x in os.environ}
    with suppress(OSError):
        files.write_json(memo, values)


def without_credentials(text: str) -> str:
    """Return `text` without the user and the password of any address in it."""
    return _CREDENTIALS.sub("//", text)
