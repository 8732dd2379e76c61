"""The model's source code in a checkpoint: storing it, and building a model from it."""

import functools
import inspect
import io
import modulefinder
import sys
import typing
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from asr_core.checkpoint.format import DESCRIPTION, MODULES, SOURCE, Checkpoint
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import FeatureExtractor, build_extractor
from asr_core.models.base import LoadedModel, SpeechModel
from asr_core.models.encoders.features import build_features
from asr_core.models.encoders.loading import build_for_checkpoint
from asr_core.models.saved import building_for, load_tokenizer
from asr_core.models.signature import FEATURES, differing_parts, feature_signature
from asr_core.storage import files
from asr_core.system.resources import RECIPES
from asr_core.tokenizer import TextConfig

# The recipes' model.py in each release, which is the project's own code and needs no trust.
_RELEASED_SOURCES = {
    "2c056d1c10eeed03e9b327dca350cc37e43cafcccfc46c28a34744e71850f229",  # 0.1.0
    "24d5f10c4910ead678fcc837dbd01fab81822d604060e32e6606385bb72f363c",  # 0.9.0
    "42bb7010e05937dbd61541aaf7b0430fd3399f4fe7c8c2fbc6531ceb1558bb66",  # 0.10.0
}


def source_files(model: SpeechModel, build: Callable[..., SpeechModel]) -> dict[str, bytes]:
    """Return the source that a checkpoint stores, which is none if it is all the library's.

    Args:
        model: The model, whose class's file is taken.
        build: The function that built it. Its file is taken if the class is the library's.
    """
    while isinstance(build, functools.partial):
        build = build.func
    is_library_model = type(model).__module__.startswith("asr_core.")
    if is_library_model and getattr(build, "__module__", "").startswith("asr_core."):
        return {}
    try:
        path = Path(inspect.getfile(build if is_library_model else type(model)))
    except (OSError, TypeError):  # a model typed in at a prompt has no file
        return {}
    return read_with_neighbours(path)


def read_with_neighbours(path: Path) -> dict[str, bytes]:
    """Return the source file at `path`, and an archive of the files beside it that it imports."""
    if not path.is_file():
        return {}
    sources = {SOURCE: path.read_bytes()}
    finder = _NeighbourFinder([str(path.parent)], excludes=["asr_core"])
    finder.run_script(str(path))
    found = {getattr(module, "__file__", None) for module in finder.modules.values()}
    neighbours = sorted({Path(name) for name in found if name} - {path})
    if neighbours:
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zipped:
            for each in neighbours:  # ZipInfo has a fixed date, so the bytes repeat
                name = zipfile.ZipInfo(str(each.relative_to(path.parent)))
                zipped.writestr(name, each.read_bytes())
        sources[MODULES] = archive.getvalue()
    return sources


class _NeighbourFinder(modulefinder.ModuleFinder):
    def import_module(self, partname: str, fqname: str, parent: Any) -> Any:
        """Pass over a file that is no Python, and a plain folder such as `wandb` with its logs."""
        try:
            return super().import_module(partname, fqname, parent)
        except (AttributeError, SyntaxError):
            return None


def build_stored_model(checkpoint: Checkpoint, *, trust_code: bool) -> LoadedModel:
    """Build a model from the checkpoint's own code and settings, but without its weights.

    Args:
        checkpoint: A verified checkpoint, or an imported one.
        trust_code: Whether to run code of the checkpoint's that is not one of this project's.
    """
    text = TextConfig(**checkpoint.config["text"])
    features = FeatureConfig(**checkpoint.config["features"])
    with building_for(checkpoint.folder):
        if checkpoint.has(DESCRIPTION) and not checkpoint.has(SOURCE):
            tokenizer = checkpoint.tokenizer if checkpoint.pieces else None
            model = build_for_checkpoint(checkpoint)
            return LoadedModel(model, tokenizer, text, build_features(model.description, features))
        return _build_from_source(checkpoint, text, features, trust_code)


def is_trusted(checkpoint: Checkpoint) -> bool:
    """Return True if the code in `checkpoint` is an unchanged recipe's of this project."""
    known = {*map(files.sha256, RECIPES.glob(f"*/{SOURCE}")), *_RELEASED_SOURCES}
    has_neighbours = (checkpoint.folder / MODULES).exists()
    return files.sha256(checkpoint.folder / SOURCE) in known and not has_neighbours


def _build_from_source(
    checkpoint: Checkpoint, text: TextConfig, features: FeatureConfig, trust_code: bool
) -> LoadedModel:
    _require_trust(checkpoint, trust_code)
    with _imported(checkpoint.folder / SOURCE, checkpoint.folder / MODULES) as module:
        classes = [
            each
            for each in vars(module).values()
            if inspect.isclass(each) and issubclass(each, SpeechModel) and each is not SpeechModel
        ]
        build = getattr(module, "build_model", classes[0] if len(classes) == 1 else None)
        if build is None or not hasattr(module, "ModelConfig"):
            raise Refused(
                f"{checkpoint.folder / SOURCE} must define ModelConfig, and either "
                "build_model(config, num_bins, vocab_size) or one SpeechModel that takes those."
            )
        config = _build_config(module.ModelConfig, checkpoint.config["model"])
        model = build(config, features.num_bins, len(checkpoint.pieces))
        # A file may have functions of these names for other ends, if the run has not used them.
        extractor: FeatureExtractor = build_extractor(features)
        if FEATURES in (checkpoint.state["model_signature"] or {}):
            extractor = _build_custom_extractor(checkpoint, module, config, features)
        tokenizer = None
        if checkpoint.pieces:
            build_tokenizer = getattr(module, "build_tokenizer", lambda config, text: None)
            tokenizer = load_tokenizer(checkpoint, functools.partial(build_tokenizer, config, text))
        return LoadedModel(model, tokenizer, text, extractor)


def _build_custom_extractor(
    checkpoint: Checkpoint, module: ModuleType, config: Any, features: FeatureConfig
) -> FeatureExtractor:
    if hasattr(module, "build_features"):
        extractor = module.build_features(config, features)
        if not differing_parts(checkpoint.state["model_signature"], feature_signature(extractor)):
            return extractor
    raise Refused(
        f"{checkpoint} was trained on features of its own, so {checkpoint.folder / SOURCE} must "
        "define the build_features(config, features) that gives them. Decode it with its recipe."
    )


def _require_trust(checkpoint: Checkpoint, trust_code: bool) -> None:
    stored = checkpoint.folder / SOURCE
    if not stored.is_file():
        raise Refused(f"{checkpoint} has no {SOURCE}. Decode it with the recipe that trained it.")
    if not (trust_code or is_trusted(checkpoint)):
        raise Refused(
            f"{checkpoint} is from an edited recipe, so loading it runs the code in {stored}. "
            "If you trust that, add --trust-code, or trust_code=True in Python."
        )


@contextmanager
def _imported(path: Path, neighbours: Path) -> Iterator[ModuleType]:
    """Import the file at `path`, with the archive of its `neighbours` on Python's path.

    The neighbours have bare names, which the program or another model may use too, so they are
    unloaded again.
    """
    names: set[str] = set()
    if neighbours.exists():
        with zipfile.ZipFile(neighbours) as archive:
            names = {Path(name).parts[0].removesuffix(".py") for name in archive.namelist()}

    def unload_neighbours() -> dict[str, ModuleType]:
        return {
            key: sys.modules.pop(key) for key in list(sys.modules) if key.split(".")[0] in names
        }

    name = f"saved_model_{files.sha256(path)[:16]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    displaced = unload_neighbours()
    sys.path.insert(0, str(neighbours))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # `import` would write a .pyc
        yield module
    except ImportError as error:
        raise Refused(f"{path} needs what is not installed here: {error}.") from error
    finally:
        sys.path.remove(str(neighbours))
        unload_neighbours()
        sys.modules.update(displaced)


def _build_config(config_class: Any, settings: Any) -> Any:
    if not (hasattr(config_class, "__dataclass_fields__") and isinstance(settings, dict)):
        return settings
    types = typing.get_type_hints(config_class)
    return config_class(**{key: _build_config(types[key], each) for key, each in settings.items()})
