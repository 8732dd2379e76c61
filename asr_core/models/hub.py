"""A `transformers` model's files, on a hub or in a folder."""

import hashlib
import importlib.util
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from typing import Any

import torch

from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.text import TextConfig

EXPORT_SETTINGS = "asr_core"  # the key in config.json for the settings that only our exports have
_TIMEOUT_SECONDS = 10
_PREPROCESSOR = "preprocessor_config.json"
_MODEL_FILES = (
    "*config.json",
    "vocab.json",
    "tokenizer.json",
    "model*.safetensors",
    "pytorch_model*.bin",
)


class Unreachable(Refused):
    """A file is not in the cache, and the hub cannot be asked whether the model has it."""


def require_transformers() -> None:
    """Refuse to go on unless transformers is installed."""
    if importlib.util.find_spec("transformers") is None:
        raise Refused(
            "A pretrained model needs transformers. Run `pip install '.[pretrained]'` in a "
            "checkout of asr-core, or `pip install 'transformers>=5,<6'`."
        )


def require_model(name: str) -> None:
    """Refuse a `name` that is no path here, unless the hub or its cache has such a model."""
    no_path = f"There is no file or folder {Path(name).absolute()}"
    if importlib.util.find_spec("transformers") is None:
        raise Refused(
            f"{no_path}. If {name} is a model on the Hugging Face hub, it needs transformers: run "
            "`pip install 'transformers>=5,<6'`."
        )
    import huggingface_hub

    _silence_request_logs()
    repository, revision = _locate(name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(
            repository, "config.json", revision=revision
        )
        if isinstance(cached, str):
            return
        # This asks once. A download would try again for half a minute if there is no network.
        url = huggingface_hub.hf_hub_url(repository, "config.json", revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise Refused(
            f"{no_path}, and neither the Hugging Face hub nor its cache gives a model of that "
            f"name. Check the spelling. The cause: {one_line(error)}"
        ) from error


def digest(name: str) -> str:
    """Identify the model `name`: in a folder by its files' contents, on the hub by its commit."""
    folder = Path(_expand_user(name))
    if folder.is_dir():
        paths = sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern))
        with _loading(name):
            parts = [f"{path.name} {files.sha256(path)}" for path in paths]
            # MMS has over a thousand of these, which would take long to read.
            adapters = {path.name: path.stat() for path in sorted(folder.glob("adapter.*"))}
            parts += [f"{key} {x.st_size} {x.st_mtime_ns}" for key, x in adapters.items()]
    else:
        with _loading(name):
            config = _find_file(name, "config.json")
        parts = [name, config.parent.name if config else ""]  # the cache has a folder per commit
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def load(name: str, model_class: Any, config: Any) -> tuple[Any, set[str]]:
    """Load a model in float32.

    Args:
        name: A folder, or a name on the hub.
        model_class: The class of transformers to load it as.
        config: The transformers config to build it with.

    Returns:
        The model, and the names of the tensors that its files lack.
    """
    source, revision = _locate(name)
    with _loading(name):
        try:
            model, report = model_class.from_pretrained(
                source,
                revision=revision,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, with their names.
                trust_remote_code=False,
                use_kernels=False,  # On a GPU it would fetch those from the hub, and run them.
            )
        except OSError:
            # Without the hub, transformers blames the model. These calls name the true cause.
            if _find_file(name, "model.safetensors") is None:
                _find_file(name, "pytorch_model.bin")
            raise
    if report["mismatched_keys"]:
        tensor, saved, expected = min(report["mismatched_keys"])
        raise Refused(
            f"The weights of {name} do not fit its config.json: {tensor} has the shape "
            f"{tuple(saved)}, not {tuple(expected)}. Restore both."
        )
    return model, set(report["missing_keys"])


def refuse_missing_weights(name: str, missing: Collection[str]) -> None:
    """Refuse the model `name` if any tensors are `missing`, since those would start at random."""
    if missing:
        raise Refused(
            f"{name} lacks {len(missing)} of its weights, such as {min(missing)}. Restore it."
        )


def load_tokenizer(name: str, tokenizer_class: Any) -> Any:
    """Load the tokenizer of the model `name` as transformers' `tokenizer_class`."""
    source, revision = _locate(name)
    with _loading(name):
        return tokenizer_class.from_pretrained(source, revision=revision)


def read_config(name: str) -> dict[str, Any]:
    """Return the config.json of the model `name`, or refuse one that has none."""
    config = read_json(name, "config.json")
    if config is None:
        raise Refused(
            f"{name} has no config.json. Name a folder that save_pretrained has "
            "written, a run of ours, or a model on the hub such as facebook/wav2vec2-base."
        )
    return config


def read_json(name: str, file: str) -> dict[str, Any] | None:
    """Return the JSON `file` of the model `name`, or None if it is known to have no such file."""
    with _loading(name):
        path = _find_file(name, file)
        if path is None:
            return None
        content = path.read_bytes()
    try:
        settings = json.loads(content)
    except ValueError as error:
        raise Refused(f"{path} is not valid JSON ({error}). Restore it.") from error
    if not isinstance(settings, dict):
        raise Refused(f"{path} holds no JSON object. Restore it.")
    return settings


def read_tensors(name: str, stem: str) -> dict[str, torch.Tensor] | None:
    """Return the tensors in the file `stem`.safetensors or `stem`.bin of `name`, if it has one."""
    from safetensors.torch import load_file

    with _loading(name):
        if path := _find_file(name, f"{stem}.safetensors"):
            return load_file(path)
        if path := _find_file(name, f"{stem}.bin"):
            return torch.load(path, "cpu", weights_only=True)
    return None


def read_audio_settings(name: str) -> dict[str, Any]:
    """Return the feature extractor's settings of the model `name`.

    A processor saves them inside its own file, and a bare extractor in a file of their own.
    """
    unreachable = None
    for file in (_PREPROCESSOR, "processor_config.json"):
        try:
            settings = read_json(name, file)
        except Unreachable as error:
            unreachable = unreachable or error
            continue
        if settings is not None and file != _PREPROCESSOR:
            settings = settings.get("feature_extractor")
        if settings is not None:
            return settings
    raise unreachable or Refused(
        f"{name} has no {_PREPROCESSOR}, which says how its audio is prepared. Put that of the "
        "model that it was made from into its folder, or for wav2vec 2.0 write one "
        'such as {"sampling_rate": 16000, "do_normalize": true}.'
    )


def read_text_rules(name: str, config: dict[str, Any]) -> TextConfig | None:
    """Return the text rules that our export `name` has stored in its `config`, if it is one."""
    rules = config.get(EXPORT_SETTINGS, {}).get("text")
    try:
        return TextConfig(**rules) if rules else None
    except TypeError as error:
        raise Refused(
            f"The text rules in the config.json of {name} are unknown: {error}."
        ) from error


def _find_file(name: str, file: str) -> Path | None:
    """Return the file's place in the folder or the cache, or None if the model has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    folder = Path(_expand_user(name))
    if folder.is_dir():
        path = folder / file
        return path if path.is_symlink() or path.exists() else None
    if folder.is_absolute() or name.startswith("."):  # which no name on the hub does
        raise Refused(f"Cannot load {name}: there is no {folder.absolute()}.")
    repository, revision = _locate(name)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if cached is huggingface_hub._CACHED_NO_EXIST:
            return None
        cause = "HF_HUB_OFFLINE is set"
        if not huggingface_hub.is_offline_mode():
            cause = one_line(error.__cause__ or error)
        download = f"{repository} --revision {revision}" if revision else repository
        raise Unreachable(
            f"{name} is no folder here, the Hugging Face hub cannot be reached "
            f"({cause}), and its {file} is not in the cache, "
            f"{huggingface_hub.constants.HF_HUB_CACHE}. Run `hf download {download}` on a machine "
            "that has the hub and shares this cache, or name a folder with the model."
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Quieten transformers within the block, since its reports would drown ours."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    _silence_request_logs()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Quieten transformers, and turn its errors into refusals."""
    from safetensors import SafetensorError

    try:
        with quietly():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        raise Refused(
            f"Cannot load {name}. It must be a model's name on the Hugging Face "
            "hub, a folder that save_pretrained has written, a run of ours or a file of fairseq's. "
            f"The cause: {one_line(error)}"
        ) from error


def _silence_request_logs() -> None:
    for client in ("httpx", "httpx2"):  # these log a line for each request
        getLogger(client).setLevel("WARNING")


def one_line(error: BaseException) -> str:
    """Return the start of the message of `error` as one line."""
    return " ".join(str(error).split())[:300]


def _locate(name: str) -> tuple[str, str | None]:
    """Return the folder or the repository that `name` stands for, and the revision after an @."""
    path = _expand_user(name)
    if Path(path).is_dir():
        return path, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def _expand_user(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name
