"""A Whisper model as a folder for transformers, or for faster-whisper."""

import importlib.util
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr_core.errors import Refused
from asr_core.models import hub, lora
from asr_core.models.interfaces import ExportRequest
from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.features import FRAME_SECONDS
from asr_core.storage import files

# Without these faster-whisper would download whisper-tiny's tokenizer, and assume 80 mel bins.
_COPIED_FILES = ("tokenizer.json", "preprocessor_config.json")


def export_whisper(whisper: Any, generation: dict[str, Any], request: ExportRequest) -> str:
    """Write a model as `request` says, and name what reads it.

    Args:
        whisper: transformers' model. Any adapters are merged into it.
        generation: Its settings of generation.
        request: The format, the folder, the tokenizer and the text rules.
    """
    if request.format == "transformers":
        _write_for_transformers(whisper, generation, request, request.folder)
        return "transformers' WhisperForConditionalGeneration and WhisperProcessor."
    if request.format != "faster-whisper":
        raise Refused(
            f"Whisper has no export for {request.format}. Choose the format transformers, "
            "faster-whisper or plain."
        )
    if importlib.util.find_spec("ctranslate2") is None:
        raise Refused(
            "--format faster-whisper needs CTranslate2. Run `pip install '.[faster-whisper]'` in "
            "a checkout of asr-core, or `pip install faster-whisper`."
        )
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory(dir=request.folder) as scratch, hub.quietly():
        source = Path(scratch, "transformers")
        converted = Path(scratch, "converted")
        _write_for_transformers(whisper, generation, request, source)
        TransformersConverter(str(source), copy_files=list(_COPIED_FILES)).convert(str(converted))
        for path in converted.iterdir():
            shutil.move(path, request.folder)
    return "faster-whisper's WhisperModel."


def _write_for_transformers(
    whisper: Any, generation: dict[str, Any], request: ExportRequest, folder: Path
) -> None:
    import transformers

    codec = request.tokenizer
    assert isinstance(codec, WhisperCodec)
    config = whisper.config
    config.name_or_path = ""
    config.dropout = 0.0
    setattr(config, hub.EXPORT_SETTINGS, {"text": asdict(request.text)})
    lora.merge_adapters(whisper)
    whisper.generation_config = transformers.GenerationConfig(
        **_complete_generation(generation, codec, request.text.language, config)
    )
    extractor = transformers.WhisperFeatureExtractor(
        feature_size=config.num_mel_bins,
        chunk_length=round(config.max_source_positions * FRAME_SECONDS),
    )
    with hub.quietly():
        for part in (whisper, extractor, _convert_tokenizer(codec)):
            part.save_pretrained(folder)


def _complete_generation(
    generation: dict[str, Any], codec: WhisperCodec, language: str | None, config: Any
) -> dict[str, Any]:
    """Return all that transformers needs to transcribe in `language`, also with timestamps."""
    control = [codec.start, codec.translate, codec.transcribe, codec.earlier, codec.no_speech]
    settings = {
        "alignment_heads": generation["alignment_heads"],
        "begin_suppress_tokens": generation["begin_suppress_tokens"],
        "suppress_tokens": sorted({*generation["suppress_tokens"], *control}),
        "bos_token_id": codec.end,
        "eos_token_id": codec.end,
        "pad_token_id": codec.end,
        "decoder_start_token_id": codec.start,
        "no_timestamps_token_id": codec.no_times,
        "prev_sot_token_id": codec.earlier,
        "is_multilingual": codec.is_multilingual,
        "max_initial_timestamp_index": 50,
        "max_length": config.max_target_positions,
    }
    if codec.is_multilingual:
        tokens = {f"<|{code}|>": token for code, token in codec.languages.items()}
        settings["lang_to_id"] = tokens
        settings["task_to_id"] = {"transcribe": codec.transcribe, "translate": codec.translate}
        settings["task"] = "transcribe"
        if codec.has_language(language):
            chosen = codec.choose_language(language, None)
            settings["language"] = next(name for name in tokens if tokens[name] == chosen)
    return settings


def _convert_tokenizer(codec: WhisperCodec) -> Any:
    import transformers

    added = codec.definition["added_tokens"]
    special = [each["content"] for each in added if each["special"] and each["id"] != codec.end]
    with tempfile.TemporaryDirectory() as scratch:
        files.write_json(Path(scratch, "tokenizer.json"), codec.definition)
        return transformers.WhisperTokenizer.from_pretrained(scratch, extra_special_tokens=special)
