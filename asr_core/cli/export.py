"""`asr export`: a model to hand on."""

from typing import Any

from asr_core import inference


def export_model(**options: Any) -> None:
    """Call `inference.export_model` with `options`, and print its summary."""
    print(inference.export_model(**options))
