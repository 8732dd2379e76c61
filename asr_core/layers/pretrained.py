"""A `transformers` model's files, from a hub, from a folder, or from one of our checkpoints."""

import importlib.util
import json
from collections.abc import Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.layers.speech_model import saved_file
from asr_core.tokenizer import WORD_START, TextConfig, Tokenizer

DESCRIPTION = "pretrained.json"  # in a checkpoint, which therefore needs neither hub nor folder


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise Refused(
            "A pretrained model needs transformers. Run `pip install '.[wav2vec2]'` in a checkout "
            "of asr-core, or `pip install 'transformers>=5,<6'`."
        )


def describe(name: str) -> tuple[dict[str, Any], bool]:
    """The architecture and the audio it takes; and whether a checkpoint has supplied them."""
    if stored := saved_file(DESCRIPTION):
        return json.loads(stored), True
    if Path(name).expanduser().is_file():
        raise Refused(f"model.pretrained={name} is a file. {FAIRSEQ_ADVICE}")
    config = _read(name, "config.json") or {}
    if config.get("model_type") != "wav2vec2" or config.get("add_adapter"):
        kind = "one with an adapter" if config.get("add_adapter") else config.get("model_type")
        raise Refused(
            f"model.pretrained={name} must be a wav2vec 2.0 or XLSR model with its config.json, "
            f"such as facebook/wav2vec2-base. It is: {kind or 'no such model'}."
        )
    audio = _read(name, "preprocessor_config.json")
    audio = audio or (_read(name, "processor_config.json") or {}).get("feature_extractor", {})
    rate, normalize = audio.get("sampling_rate", 16_000), audio.get("do_normalize", True)
    return {"config": config, "sampling_rate": rate, "normalize": normalize}, False


FAIRSEQ_ADVICE = (
    "fairseq's wav2vec files cannot be loaded. Take the same model in the transformers format: "
    "+exp=wav2vec2 model.pretrained=facebook/wav2vec2-base for wav2vec_small.pt, or "
    "facebook/wav2vec2-large-lv60, facebook/wav2vec2-large-xlsr-53, facebook/wav2vec2-xls-r-300m. "
    "For a model of your own, run transformers' script "
    "convert_wav2vec2_original_pytorch_checkpoint_to_pytorch.py, and name the folder it writes."
)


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


def pretrained_tokenizer(name: str, text: TextConfig) -> Tokenizer:
    """The tokenizer of the model's own head, with its letters in the case of our transcripts."""
    symbols = [symbol for symbol, _ in own_vocabulary(name)[3:]]
    cased = [text.in_case(x) if len(x) == len(text.in_case(x)) == 1 else x for x in symbols]
    return Tokenizer.of_symbols(cased if len(set(cased)) == len(cased) else symbols)


def no_head(name: str) -> Refused:
    return Refused(f"{name} has no CTC head with one vocabulary of its own. Use model.head=new.")


@contextmanager
def loading(name: str) -> Iterator[None]:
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
            f"hub, or a folder that save_pretrained has written. The cause: {cause}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _read(name: str, file: str) -> dict[str, Any] | None:
    from transformers.utils import cached_file

    with loading(name):
        path = cached_file(location(name), file, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else None
