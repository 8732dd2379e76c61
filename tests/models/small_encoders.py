"""Small random models of each kind that transformers has a CTC or transducer head for."""

import json
from functools import partial

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

from asr_core.models.loading import find_model
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.shortcuts import remember
from tests.support import Run

RATE = 16_000
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", *"|eoardmif"]
MERGES = [("▁", "d"), ("▁d", "o"), ("r", "e"), ("▁", "re"), ("m", "i"), ("▁", "f")]
PIECES = ["<unk>", "<|nospeech|>", *map("".join, MERGES), *"▁eoardmif"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24, "initializer_range": 0.3}
_extract = transformers.SeamlessM4TFeatureExtractor._extract_fbank_features


def _extract_once(extractor, samples):
    """w2v-BERT's extractor loops over the frames in Python."""
    settings = extractor.mel_filters.shape, extractor.sampling_rate
    return remember(settings, samples, partial(_extract, extractor, samples)).copy()


transformers.SeamlessM4TFeatureExtractor._extract_fbank_features = _extract_once


def save(model, folder):
    """Save `model` with statistics in its BatchNorms, as a trained one has."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def piece_tokenizer(blank):
    rows = {piece: row for row, piece in enumerate([*PIECES, blank])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(rows, MERGES, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<|nospeech|>"])
    return transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token="<unk>", pad_token=blank
    )


def write_parakeet(folder, head="CTC", decoder_size=12, **sizes):
    """As in the published ones, the blank is the last token."""
    encoder = SIZES | {"subsampling_conv_channels": 4, "conv_kernel_size": 5} | sizes
    blank = len(PIECES)
    settings = {"encoder_config": encoder, "vocab_size": blank + 1, "pad_token_id": blank}
    if head != "CTC":
        settings |= {"blank_token_id": blank, "max_symbols_per_step": 3}
        settings |= {"decoder_hidden_size": decoder_size}
    model_class = getattr(transformers, f"ParakeetFor{head}")
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    if head != "CTC":
        outputs = model.joint.head.out_features
        model.joint.head.bias.data[blank] = 0.0 if head == "TDT" else 1.5
        model.generation_config.decoder_start_token_id = blank
        model.generation_config.suppress_tokens = list(range(blank + 1, outputs)) or None
    transformers.ParakeetProcessor(
        transformers.ParakeetFeatureExtractor(),
        piece_tokenizer("<pad>" if head == "CTC" else "<blank>"),
        decoder_type=head.lower(),
    ).save_pretrained(folder)
    return save(model, folder)


def write_letters(folder, vocabulary, language=None):
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", target_lang=language)
    tokenizer.save_pretrained(folder)


def write_w2v_bert(folder, has_head=False, **sizes):
    """Like the published one, this has neither a head nor a vocabulary by default."""
    settings = SIZES | {"conv_depthwise_kernel_size": 5, "output_hidden_size": 16} | sizes
    config = transformers.Wav2Vec2BertConfig(
        **settings, vocab_size=len(LETTERS) if has_head else None
    )
    torch.manual_seed(0)
    model_class = transformers.Wav2Vec2BertForCTC if has_head else transformers.Wav2Vec2BertModel
    save(model_class(config), folder)
    transformers.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
    if has_head:
        write_letters(folder, {x: n for n, x in enumerate(LETTERS)})
    return folder


def write_mms(folder):
    """Each language has its own adapters, and a vocabulary of its own order and size."""
    write_wav2vec2(folder, norm="layer", adapter_attn_dim=4)
    alphabets = {"eng": LETTERS, "tur": [*LETTERS[:4], "ş", *LETTERS[:3:-1]]}
    alphabets |= {"srp-script_latin": LETTERS, "srp-script_cyrillic": [*LETTERS[:5], *"да"]}
    main = transformers.Wav2Vec2ForCTC.from_pretrained(folder)._get_adapters()
    for language, letters in alphabets.items():
        tensors = {name: x.detach() for name, x in main.items()}
        if language != "eng":
            tensors = {name: 0.3 * torch.randn_like(x) for name, x in tensors.items()}
            tensors["lm_head.weight"] = 0.3 * torch.randn(len(letters), 16)
            tensors["lm_head.bias"] = torch.zeros(len(letters))
        save_file(tensors, folder / f"adapter.{language}.safetensors")
    rows = {key: {x: n for n, x in enumerate(letters)} for key, letters in alphabets.items()}
    write_letters(folder, rows, "eng")
    return folder


def write_other(folder, kind, **sizes):
    """A model with the Auto classes' defaults, of a `kind` that has no preset."""
    small = SIZES | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    small |= {"conv_kernel": [10, 3, 3, 3, 3, 2, 2], "conv_stride": [5, 2, 2, 2, 2, 2, 2]}
    small |= {"num_conv_pos_embeddings": 4, "subsampling_conv_channels": 4}
    small |= {"num_key_value_heads": 2, **sizes}
    config_class = transformers.CONFIG_MAPPING[kind]
    parts = config_class().sub_configs
    settings = small | {"vocab_size": len(LETTERS)}
    if parts:
        shared = {"vocab_size": len(PIECES) + 1, "initializer_range": 0.3}
        settings = dict.fromkeys(parts, small | shared) | shared
        settings |= {"pad_token_id": len(PIECES), "blank_token_id": len(PIECES)}
    torch.manual_seed(0)
    save(transformers.AutoModelForCTC.from_config(config_class(**settings)), folder)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    if parts:
        extractor = transformers.FEATURE_EXTRACTOR_MAPPING[config_class]()
        piece_tokenizer("<pad>").save_pretrained(folder)
    else:
        write_letters(folder, {x: n for n, x in enumerate(LETTERS)})
    extractor.save_pretrained(folder)
    return folder


# Each kind's preset, and the function that writes it.
KINDS = {
    "parakeet_ctc": ("parakeet", write_parakeet),
    "parakeet_rnnt": ("parakeet", partial(write_parakeet, head="RNNT")),
    "parakeet_tdt": ("parakeet", partial(write_parakeet, head="TDT")),
    "w2v_bert": ("w2v_bert", write_w2v_bert),
    "mms": ("mms", write_mms),
}


def fine_tune(folder, corpus, preset, pretrained, run_class=Run, **overrides):
    options = {"+exp": preset, "model__pretrained": pretrained, "model__dropout": 0}
    options |= {"optim__lr": 1e-3, "train__max_steps": 3, "tokenizer__vocab_size": 20}
    return run_class(folder, corpus, **options | overrides)


def noise(samples, seed=0):
    loudness = np.abs(np.sin(np.arange(samples) / 900))
    return (0.1 * loudness * np.random.RandomState(seed).randn(samples)).astype(np.float32)


def load(folder, language=None):
    return find_model(folder).load(trust_code=False, weights=None, language=language)


def as_batch(loaded, *sounds):
    rows = [loaded.extractor(sound) for sound in sounds]
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def their_input(folder, sound):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return extractor(sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
