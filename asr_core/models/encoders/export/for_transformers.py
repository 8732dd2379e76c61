"""A model of the family as a `transformers` folder."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from asr_core.errors import Refused
from asr_core.models import hub, lora
from asr_core.models.encoders.export.tokenizers import convert_letters, convert_pieces
from asr_core.models.encoders.features import OwnFeatures
from asr_core.models.encoders.source import PretrainedSource
from asr_core.models.encoders.vocabulary.languages import ADAPTER_LAYER
from asr_core.models.interfaces import ExportRequest

_BY_TOKEN = ("ctc_output.", "token_output.", "decoder.embedding.")


def write_for_transformers(model: Any, request: ExportRequest) -> str:
    """Write the `Backbone` `model` as `request` says, and name the classes that read it."""
    import transformers

    source = PretrainedSource(model.description)
    config = source.config()
    config.name_or_path = ""
    config.dtype = torch.float32
    setattr(config, hub.EXPORT_SETTINGS, _export_settings(model, request))
    lora.merge_adapters(model.network)
    tensors = model.state_dict()
    extractor = _convert_extractor(model, request, config)
    if not model.can_search:
        converted = _assemble(source, transformers.Wav2Vec2ForPreTraining, config, tensors)
        _save(request, converted, extractor)
        return "Wav2Vec2ForPreTraining and Wav2Vec2FeatureExtractor"
    if source.model_class._tied_weights_keys:
        raise Refused(
            f"In transformers, {source.model_type} shares its head with its encoder, and here the "
            "two are trained apart. Choose the format plain."
        )
    language = model.description.get("language")
    if hasattr(source.skeleton, "lm_head"):
        tokenizer = convert_letters(request.require_tokenizer(), config, language)
    else:
        tokenizer, order = convert_pieces(request.require_tokenizer(), config)
        tensors |= {name: x[order] for name, x in tensors.items() if name.startswith(_BY_TOKEN)}
    if source.is_transducer:
        converted = _assemble(source, source.model_class, config, _join_outputs(tensors))
        _save(request, converted, _prepare_generation(converted, extractor, tokenizer))
    else:
        converted = _assemble(source, source.model_class, config, tensors)
        _save(request, converted, extractor, tokenizer)
    if language:
        _write_language(converted, request, language)
    return f"{type(converted).__name__} and AutoProcessor"


def _export_settings(model: Any, request: ExportRequest) -> dict[str, Any]:
    """Return what transformers has no setting for, and we need to use the export like its run."""
    settings: dict[str, Any] = {"text": asdict(request.text)}
    if request.tokenizer:
        settings["leading_space"] = request.tokenizer.has_leading_space
    if "variance_floor" in model.description:
        settings["variance_floor"] = model.description["variance_floor"]
    return settings


def _convert_extractor(model: Any, request: ExportRequest, config: Any) -> Any:
    import transformers

    if isinstance(request.extractor, OwnFeatures):
        return request.extractor.extractor
    normalizes_features = request.extractor.config.normalize == "utterance"
    return transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=model.sampling_rate,
        do_normalize=model.description["normalize"] or normalizes_features,
        return_attention_mask=config.feat_extract_norm == "layer",
    )


def _assemble(
    source: PretrainedSource, model_class: Any, config: Any, tensors: dict[str, Tensor]
) -> Any:
    with torch.device("meta"):
        converted = model_class(config)
    targets = converted.state_dict()
    renamed = {source.to_transformers_name(name): x for name, x in tensors.items()}
    # A CTC head may be a convolution of width 1.
    reshaped = {name: x.view_as(targets[name]) for name, x in renamed.items()}
    converted.load_state_dict(reshaped, assign=True)
    return converted


def _join_outputs(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make one layer of a transducer's outputs for the tokens and for any durations."""
    for kind in ("weight", "bias"):
        names = [f"{layer}.{kind}" for layer in ("token_output", "duration_output")]
        tensors[f"joint.head.{kind}"] = torch.cat([tensors.pop(x) for x in names if x in tensors])
    return tensors


def _prepare_generation(converted: Any, extractor: Any, tokenizer: Any) -> Any:
    """Set a transducer's settings of generation, and return the processor that decodes with it."""
    import transformers

    config = converted.config
    durations = range(config.vocab_size, converted.joint.head.out_features)
    converted.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=config.blank_token_id,
        pad_token_id=config.pad_token_id,
        suppress_tokens=list(durations) or None,
    )
    processor_class = transformers.PROCESSOR_MAPPING[type(config)]
    return processor_class(extractor, tokenizer, decoder_type="tdt" if durations else "rnnt")


def _write_language(converted: Any, request: ExportRequest, language: str) -> None:
    """Write an MMS model's adapters and head once more, as the file that `load_adapter` takes."""
    from safetensors.torch import save_file

    tensors = {
        name: x
        for name, x in converted.state_dict().items()
        if ADAPTER_LAYER in name or name.startswith("lm_head.")
    }
    save_file(tensors, request.folder / f"adapter.{language}.safetensors", {"format": "pt"})


def _save(request: ExportRequest, *parts: Any) -> None:
    with hub.quietly():
        for part in parts:
            part.save_pretrained(request.folder)
