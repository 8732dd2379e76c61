"""A `transformers` model's files, on a hub or in a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from typing import Any

import torch

from asr_core.errors import Refused
from asr_core.tokenizer import WORD_START

FAMILIES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}


def describe(name: str) -> dict[str, Any]:
    """The architecture, and the audio that it takes."""
    config = _read(name, "config.json") or {}
    if config.get("model_type") not in FAMILIES or config.get("add_adapter"):
        kind = "one with an adapter" if config.get("add_adapter") else config.get("model_type")
        raise Refused(
            f"model.pretrained={name} must be a wav2vec 2.0, XLSR, HuBERT or WavLM model with its "
            f"config.json, such as facebook/wav2vec2-base. It is: {kind or 'no such model'}."
        )
    audio = _read(name, "preprocessor_config.json")
    audio = audio or (_read(name, "processor_config.json") or {}).get("feature_extractor", {})
    rate, normalize = audio.get("sampling_rate", 16_000), audio.get("do_normalize", True)
    version = {} if config["model_type"] == "wav2vec2" else {"version": 2}
    return version | {"config": config, "sampling_rate": rate, "normalize": normalize}


def load(name: str, kind: Any, config: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that its files lack."""
    with _loading(name):
        model, report = kind.from_pretrained(
            _location(name), config=config, dtype=torch.float32, output_loading_info=True
        )
    return model, set(report["missing_keys"])


def own_vocabulary(name: str) -> list[tuple[str, int | None]]:
    """Our tokens in order, each with its row in the model's own CTC head, if it has one."""
    vocabulary = _read(name, "vocab.json")
    if not vocabulary or not all(isinstance(row, int) for row in vocabulary.values()):
        raise no_head(name)
    settings = _read(name, "tokenizer_config.json") or {}

    def special(role: str, default: str) -> str:
        token = settings.get(f"{role}_token") or default
        return token["content"] if isinstance(token, dict) else token

    first = [special("pad", "<pad>"), special("bos", "<s>"), special("unk", "<unk>")]
    if first[0] not in vocabulary:
        raise Refused(f"The vocabulary of {name} lacks its blank, {first[0]}. Use model.head=new.")
    names = {special("word_delimiter", "|"): WORD_START, special("eos", "</s>"): "</s>"}
    rest = sorted(vocabulary.keys() - set(first), key=vocabulary.__getitem__)
    return [(names.get(token, token), vocabulary.get(token)) for token in first + rest]


def no_head(name: str) -> Refused:
    return Refused(f"{name} has no CTC head with one vocabulary of its own. Use model.head=new.")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Around calls into transformers, whose reports would drown ours."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for client in ("httpx", "httpx2"):  # these log a line for each request
        getLogger(client).setLevel("WARNING")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise Refused(
            f"Cannot load model.pretrained={name}. It must be a model's name on the Hugging Face "
            "hub, a folder that save_pretrained has written, a run of ours or a file of fairseq's. "
            f"The cause: {cause}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _read(name: str, file: str) -> dict[str, Any] | None:
    from transformers.utils import cached_file

    with _loading(name):
        path = cached_file(_location(name), file, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else None
