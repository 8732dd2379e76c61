"""A random Whisper of a few thousand parameters, whose window is 4 s, and runs that train it."""

import torch

from tests.speech import write_part
from tests.support import Run

WINDOW_SECONDS = 4
POSITIONS = 96
SPECIAL = "endoftext startoftranscript en ru no translate transcribe startoflm startofprev nospeech"


def write_whisper(folder, multilingual=True, ends_soon=False, **sizes):
    """Its tokens are bytes, and one piece for a space and D.

    With `ends_soon` it leans ever more to the end token, which spares the guards' retries.
    """
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    symbols = [*bytes_to_unicode().values(), "ĠD"]
    special = [f"<|{name}|>" for name in [*SPECIAL.split(), "notimestamps"]]
    tokenizer = transformers.WhisperTokenizer(
        {symbol: n for n, symbol in enumerate([*symbols, special[0]])},
        [("Ġ", "D")],
        extra_special_tokens=special[1:],
    )
    tokenizer.save_pretrained(folder)
    frames = 50 * WINDOW_SECONDS
    end = len(symbols)
    config = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "init_std": 0.2}
    config |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    config |= {"max_source_positions": frames, "max_target_positions": POSITIONS}
    config |= {"vocab_size": len(tokenizer) + frames + 1, "decoder_start_token_id": end + 1}
    config |= {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    config |= {"begin_suppress_tokens": None, **sizes}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config))
    if ends_soon:
        decoder = model.model.decoder
        with torch.no_grad():
            decoder.embed_tokens.weight[end, 0] = 2
            decoder.embed_tokens.weight[[symbols.index(x) for x in "OREMI"], 0] = -1
            decoder.embed_positions.weight[:, 0] = 10 * (torch.arange(POSITIONS) - 6).clamp(-1, 2)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=multilingual, suppress_tokens=[1], begin_suppress_tokens=[end]
    )
    model.save_pretrained(folder)
    return folder


def fine_tune(folder, corpus, pretrained, **overrides):
    options = {"+exp": "whisper_quick", "model__pretrained": pretrained, "optim__lr": 1e-2}
    options |= {"whisper__non_speech": 0.2, "train__max_steps": 4, "memory__preflight": False}
    return Run(folder, corpus, **options | overrides)


def fine_tune_briefly(folder, source, **overrides):
    """Two updates, for a simulated GPU, which is slow. The corpus and the model are in `source`."""
    if not (source / "model").exists():
        write_part(source / "train", [1.0] * 12, beeps=True)
        write_part(source / "dev", [1.0], speaker=2, beeps=True)
        write_whisper(source / "model", ends_soon=True)
    options = {"train__max_steps": 2, "train__batch_seconds": 6}
    return fine_tune(folder, source, source / "model", **options | overrides)
