"""What the commands that run a model over audio share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from asr_core.inference import Recognizer
from asr_core.run.cpu_contention import adapt_affinity

_PERCENTAGE_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"


def load_recognizer(model: Path, options: dict[str, Any]) -> Recognizer:
    """Return a `Recognizer` for `model`. Any of `options` that is None keeps its default."""
    given = {key: value for key, value in options.items() if value is not None}
    return Recognizer(model, **given)


@contextmanager
def share_cpu() -> Iterator[None]:
    """Keep the threads to the cores that other programs leave free. With a GPU, do nothing."""
    with adapt_affinity(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        yield


@contextmanager
def progress_bar(total: float | None) -> Iterator[Any]:
    """Yield a bar that shows only on a terminal. Without a `total` it counts utterances."""
    layout = _PERCENTAGE_FORMAT if total else None
    bar = tqdm(total=total, unit=" utterances", bar_format=layout, disable=None, leave=False)
    with bar, logging_redirect_tqdm():
        yield bar
