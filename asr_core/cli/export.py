"""`asr export`: a fine-tuned wav2vec 2.0 model as a `transformers` folder."""

import tempfile
from pathlib import Path

import torch

from asr_core import files
from asr_core.checkpoint.source import load_model
from asr_core.checkpoint.tensors import uses_average
from asr_core.errors import Refused
from asr_core.layers import Wav2Vec2
from asr_core.stored.store import open_model
from asr_core.tokenizer import BLANK, FIRST_PIECE, SOS_EOS, WORD_START


def export_model(model: Path, folder: Path, *, trust_code: bool, weights: str | None) -> None:
    files.require_unused(folder)
    checkpoint = open_model(model)
    ours = load_model(checkpoint, trust_code=trust_code, weights=weights)
    if not isinstance(ours, Wav2Vec2):
        raise Refused(f"{checkpoint} is no wav2vec 2.0 model. Its own folder is all that it needs.")
    pieces = checkpoint.tokenizer.pieces[FIRST_PIECE:]
    if any(WORD_START in piece[1:] or (piece[1:] and piece[0] == WORD_START) for piece in pieces):
        raise Refused("transformers has no word pieces for CTC. Train with tokenizer.kind=char.")
    import transformers

    config, space = ours.wav2vec2.config, " " if "|" in pieces else "|"
    tokens = ["<pad>", "<s>", "<unk>", *(space if x == WORD_START else x for x in pieces)]
    end = "</s>" if "</s>" in tokens else None
    config.vocab_size, config.pad_token_id, config.bos_token_id = len(tokens), BLANK, SOS_EOS
    config.eos_token_id = tokens.index(end) if end else None
    with torch.device("meta"):
        theirs = transformers.Wav2Vec2ForCTC(config)
    tensors = {k.replace("ctc_output.", "lm_head."): v for k, v in ours.state_dict().items()}
    theirs.load_state_dict(tensors, assign=True)
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=ours.sampling_rate,
        do_normalize=ours.description["normalize"],
        return_attention_mask=config.feat_extract_norm == "layer",
    )
    files.make_folder(folder.absolute().parent, "the folder")
    with files.whole_folder(folder.resolve()) as partial, tempfile.TemporaryDirectory() as scratch:
        files.write_json(path := Path(scratch, "vocab.json"), {x: n for n, x in enumerate(tokens)})
        tokenizer = transformers.Wav2Vec2CTCTokenizer(
            path, eos_token=end, word_delimiter_token=space
        )
        for part in (theirs, tokenizer, extractor):
            part.save_pretrained(partial)
    what = "the moving average at step" if uses_average(checkpoint, weights) else "step"
    print(
        f"Wrote {what} {checkpoint.step} to {folder}, for transformers' Wav2Vec2ForCTC and "
        "Wav2Vec2Processor."
    )
