"""A small wav2vec 2.0 in transformers' files. Importing this does not import transformers."""

import json

import torch


def write_wav2vec2(folder, kind="Wav2Vec2ForCTC", norm="group", **sizes):
    """A small random model, with a vocabulary in the order of facebook/wav2vec2-base-960h's."""
    import transformers

    symbols = ["<pad>", "<s>", "</s>", "<unk>", *"|EOARDMIF"]
    config = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config |= {"intermediate_size": 24, "conv_dim": [8] * 7, "vocab_size": len(symbols)}
    config |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config |= {"feat_extract_norm": norm, "do_stable_layer_norm": norm == "layer"}
    config |= {"initializer_range": 0.3, **sizes}
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model(model.config_class(**config)).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(symbols)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder
