"""`asr export`: a model to hand on."""

from typing import Any

from asr_core import inference


def export_model(**options: Any) -> None:
    print(inference.export_model(**options))
