"""Whether a checkpoint's weights would still compute what they were trained to."""

import ast
import io
import zipfile
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from asr_core.checkpoint.format import MODEL, MODULES, SOURCE, Checkpoint
from asr_core.checkpoint.tensors import format_names, model_tensors
from asr_core.errors import Refused
from asr_core.features.extractor import FeatureExtractor
from asr_core.models.base import SpeechModel
from asr_core.models.signature import FEATURES, Signature, compute_signature, differing_parts
from asr_core.models.source import build_stored_model, is_trusted, source_files

# These play no part in what weights compute, once they are loaded and no longer trained.
_FOR_TRAINING_ONLY = (
    "adapter_only",
    "dropout",
    "freeze_feature_extractor",
    "freeze_updates",
    "head",
    "layer_drop",
    "mask_channels",
    "mask_time",
    "pretrained",
)


class BuiltModel(NamedTuple):
    """A model that a command has built, and that is to take a checkpoint's weights."""

    signature: Signature
    shapes: dict[str, tuple[int, ...]]
    sources: dict[str, bytes]
    settings: dict[str, Any]  # its section `model`
    extractor: FeatureExtractor

    @classmethod
    def of(
        cls,
        model: SpeechModel,
        build: Callable[..., SpeechModel],
        config: dict[str, Any],
        extractor: FeatureExtractor,
    ) -> "BuiltModel":
        """Describe a model. This overwrites its weights.

        Args:
            model: The model, on the CPU.
            build: The function that built it.
            config: The run's whole config, as a dict.
            extractor: The model's features.
        """
        shapes = {name: tuple(tensor.shape) for name, tensor in model_tensors(model).items()}
        signature = compute_signature(model, extractor)
        sources = source_files(model, build)
        return cls(signature, shapes, sources, config.get("model") or {}, extractor)


def require_as_trained(
    checkpoint: Checkpoint,
    model: SpeechModel,
    build: Callable[..., SpeechModel],
    config: dict[str, Any],
    extractor: FeatureExtractor,
    *,
    accepted: bool,
) -> None:
    """Refuse a model in which a checkpoint's weights would compute something else.

    Call this before the weights are loaded, since it overwrites those of `model`.

    Args:
        checkpoint: The checkpoint whose weights are to be loaded.
        model: The model, on the CPU.
        build: The function that built it.
        config: The run's whole config, as a dict.
        extractor: The model's features.
        accepted: The value of checkpoint.accept_model_change, which skips the check.
    """
    if accepted:
        return
    built = BuiltModel.of(model, build, config, extractor)
    if change := describe_change(checkpoint, built):
        raise Refused(
            f"{change} Undo the change, or set checkpoint.accept_model_change=true to use the "
            "weights in the changed model."
        )


def describe_change(checkpoint: Checkpoint, built: BuiltModel) -> str | None:
    """Say why the weights of `checkpoint` may compute something else in `built`, or return None."""
    if checkpoint.shapes(MODEL) != built.shapes:
        return None  # these are other weights, as loading them will say
    causes = _changed_settings(checkpoint, built)
    stored = {name: x for name, x in checkpoint.attachments.items() if name in (SOURCE, MODULES)}
    is_edited = bool(stored) and normalized_syntax(stored) != normalized_syntax(built.sources)
    if is_edited:
        causes.append(f"the model's code differs from {checkpoint.folder / SOURCE}")
    trained = checkpoint.state["model_signature"] or {}
    if not trained and causes and stored and (not is_edited or is_trusted(checkpoint)):
        trained = _compute_stored_signature(checkpoint, built.extractor)

    has_own_features = FEATURES in trained or FEATURES in built.signature
    if has_own_features or trained.keys() & built.signature.keys():
        parts = differing_parts(trained, built.signature)
        if not parts:
            return None
        cause = format_names(causes) or "code that the model imports has changed"
        return (
            f"The weights of {checkpoint} would compute something else than they were trained "
            f"to, in the {format_names(parts)} ({cause})."
        )
    if not causes:
        return None
    return (
        f"The weights of {checkpoint} may compute something else than they were trained to "
        f"({format_names(causes)}), and there is no record of its output to compare with."
    )


def normalized_syntax(sources: dict[str, bytes]) -> list[str]:
    """Return the code of a model's `sources`, without its comments, docstrings and layout."""
    texts = [sources[SOURCE]] if SOURCE in sources else []
    if MODULES in sources:
        with zipfile.ZipFile(io.BytesIO(sources[MODULES])) as archive:
            texts += [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    return [_normalize_source(text) for text in texts]


@cache
def _normalize_source(text: bytes) -> str:
    return ast.unparse(_WithoutDocstrings().visit(ast.parse(text)))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _changed_settings(checkpoint: Checkpoint, built: BuiltModel) -> list[str]:
    trained = checkpoint.config.get("model") or {}
    return [
        f"model.{name}: {trained[name]} -> {value}"
        for name, value in built.settings.items()
        if trained.get(name, value) != value and name not in _FOR_TRAINING_ONLY
    ]


def _compute_stored_signature(checkpoint: Checkpoint, extractor: FeatureExtractor) -> Signature:
    """Run the checkpoint's own code, which must be a release's or the same as that now running."""
    try:
        model = build_stored_model(checkpoint, trust_code=True).model
    except Refused:  # only its recipe's script knows how to build it
        return {}
    return compute_signature(model, extractor)
