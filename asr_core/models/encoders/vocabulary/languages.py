"""MMS's languages. Each is a vocabulary, a head, and a small adapter in every layer."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from asr_core.errors import Refused
from asr_core.models import hub
from asr_core.models.encoders.source import PretrainedSource
from asr_core.text.languages import language_code

ADAPTER_LAYER = "adapter_layer"  # transformers' name for a layer's adapter
_USUAL_MEMBERS = {"ms": "zlm", "no": "nb"}  # of Malay and Norwegian, which are groups of languages
_MAX_LISTED = 12


class Language(NamedTuple):
    """The language of an MMS model."""

    code: str  # the model's key for it, or text.language if it is new to the model
    is_new: bool = False
    is_in_main_file: bool = False  # If so, it needs no file of its own.


def choose_language(source: PretrainedSource, wanted: str | None, head: str) -> Language | None:
    """Return the language of the model that text.language=`wanted` names, if it has languages.

    Args:
        source: The pretrained model.
        wanted: A BCP 47 tag, an English name, or one of the model's own keys.
        head: The value of model.head. A new head needs no language.
    """
    name = source.name or ""
    has_adapters = source.description["config"].get("adapter_attn_dim")
    if source.stored or not has_adapters or (head == "new" and not wanted):
        return None
    vocabularies = hub.read_json(name, "vocab.json") or {}
    codes = [code for code, each in vocabularies.items() if isinstance(each, dict)]
    if not codes:
        return None
    matches = find_matches(wanted, codes) if wanted else codes
    if len(matches) > 1:
        more = " and more" if len(matches) > _MAX_LISTED else ""
        raise Refused(
            f"{name} has {len(matches)} vocabularies{f' for {wanted}' if wanted else ''}: "
            f"{', '.join(matches[:_MAX_LISTED])}{more}. Name one with text.language or --language."
        )
    if matches:
        in_main_file = (hub.read_json(name, "tokenizer_config.json") or {}).get("target_lang")
        return Language(matches[0], is_in_main_file=len(codes) == 1 or in_main_file == matches[0])
    if head in ("own", "extend"):
        raise Refused(
            f"{name} does not have the language {wanted}. Its vocab.json lists those that it has. "
            "A new language is trained with +exp=mms and model.head=auto."
        )
    return Language(wanted or "", is_new=True)


def load_language(model: Any, name: str, language: Language) -> None:
    """Give transformers' `model`, which is from `name`, the adapters and head of `language`."""
    adapters = {key: x for key, x in model.named_modules() if key.endswith(ADAPTER_LAYER)}
    if language.is_new:
        for adapter in adapters.values():
            for part in (adapter.norm, adapter.linear_1):
                part.reset_parameters()
            # Each layer then starts as it is without an adapter.
            nn.init.zeros_(adapter.linear_2.weight)
            nn.init.zeros_(adapter.linear_2.bias)
        return
    stem = f"adapter.{language.code}"
    try:
        tensors = hub.read_tensors(name, stem)
    except hub.Unreachable:
        if not language.is_in_main_file:
            raise
        tensors = None
    if tensors is None:
        if not language.is_in_main_file:
            raise Refused(f"{name} lacks {stem}.safetensors, the weights of that language.")
        return
    if "lm_head.bias" in tensors:
        model.lm_head = nn.Linear(model.lm_head.in_features, len(tensors["lm_head.bias"]))
    parts = (*adapters, "lm_head")
    wanted = {key: x.shape for key, x in model.state_dict().items() if key.startswith(parts)}
    lost = [key for key in wanted if key not in tensors or tensors[key].shape != wanted[key]]
    if lost:
        raise Refused(f"In {name}, {stem} lacks {len(lost)} of its weights, such as {lost[0]}.")
    model.load_state_dict({key: tensors[key] for key in wanted}, strict=False)


def find_matches(wanted: str, codes: Collection[str]) -> list[str]:
    """Return the `codes` that `wanted` may mean. They look like `tur` or `srp-script_latin`."""
    from babel import Locale

    exact = [code for code in codes if code.lower() == wanted.lower()]
    if exact:
        return exact
    primary, *subtags = re.split("[-_]", wanted.lower())
    matches = [code for code in codes if code.partition("-")[0] == primary]
    short = language_code(wanted) or ""
    for meant in (short, _USUAL_MEMBERS.get(short, short)):
        matches = matches or [code for code in codes if language_code(code) == meant]
    scripts = [Locale("en").scripts.get(subtag.title(), subtag).lower() for subtag in subtags]
    in_script = [code for code in matches if code.rpartition("_")[2] in scripts]
    return in_script or matches
