"""What the commands that run a model over audio share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from asr_core.inference import Recognizer
from asr_core.run.crowding import giving_way

_SHARES = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"


def recognizer_for(model: Path, options: dict[str, Any]) -> Recognizer:
    """An option that has not been given keeps its default."""
    return Recognizer(model, **{key: x for key, x in options.items() if x is not None})


@contextmanager
def sharing_the_cpu() -> Iterator[None]:
    """Around a whole command. On a machine with a GPU it does nothing."""
    with giving_way(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        yield


@contextmanager
def progress_bar(total: float | None) -> Iterator[Any]:
    """On a terminal alone. Without a `total` it counts utterances."""
    layout = _SHARES if total else None
    bar = tqdm(total=total, unit=" utterances", bar_format=layout, disable=None, leave=False)
    with bar, logging_redirect_tqdm():
        yield bar
