"""Checkpoints that fairseq has written, and others in their form."""

import argparse
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.speech import SPEECH

FAIRSEQ = Path(os.environ.get("ASR_TEST_FAIRSEQ", SPEECH.parent / "fairseq"))
needs_fairseq = pytest.mark.skipif(
    not (FAIRSEQ / "xlsr-cfg.pt").is_file(), reason="needs fairseq's files: set ASR_TEST_FAIRSEQ"
)
SETTINGS = {
    "encoder_embed_dim": 16,
    "encoder_layers": 3,
    "encoder_attention_heads": 2,
    "encoder_ffn_embed_dim": 24,
    "conv_feature_layers": "[(8, 10, 5)] + 4 * [(8, 3, 2)] + [(8,2,2)] * 2",
    "conv_pos": 8,
    "conv_pos_groups": 2,
    "final_dim": 256,
    "normalize": True,
}
THEIR_NAMES = [
    (r"^\w+\.(?=feature_|encoder|masked)", ""),
    (r"^masked_spec_embed", "mask_emb"),
    (r"(conv_layers\.\d)\.conv", r"\1.0"),
    (r"(conv_layers\.\d)\.layer_norm", r"\1.2"),
    (r"feature_projection\.projection", "post_extract_proj"),
    (r"feature_projection\.", ""),
    (r"pos_conv_embed\.conv", "pos_conv.0"),
    (r"parametrizations\.weight\.original0", "weight_g"),
    (r"parametrizations\.weight\.original1", "weight_v"),
    (r"(encoder\.layers\.\d+)\.layer_norm", r"\1.self_attn_layer_norm"),
    (r"\.attention\.", ".self_attn."),
    (r"feed_forward\.intermediate_dense", "fc1"),
    (r"feed_forward\.output_dense", "fc2"),
    ("rel_attn_embed", "relative_attention_bias"),
    ("gru_rel_pos_linear", "grep_linear"),
    ("gru_rel_pos_const", "grep_a"),
    ("codevectors", "vars"),
    ("project_hid", "final_proj"),
]


def as_fairseq(folder, kind):
    """The tensors of the model in that folder, under fairseq's names."""
    renamed = {}
    for name, tensor in getattr(transformers, kind).from_pretrained(folder).state_dict().items():
        for pattern, theirs in THEIR_NAMES:
            name = re.sub(pattern, theirs, name)
        renamed[name] = tensor
    return renamed


def fp16_run(weights, step=7, **settings):
    """With one flat pair of moments, which are made of each tensor's own values."""
    flat = torch.cat([each.flatten() for each in weights.values()])
    state = {0: {"step": step, "exp_avg": flat / 1000, "exp_avg_sq": flat.square()}}
    group = {"lr": 1e-3, "amsgrad": True, "params": [0]}
    return {
        "args": argparse.Namespace(**{"arch": "wav2vec2"} | SETTINGS | settings),
        "model": {name: each.half() for name, each in weights.items()},
        "optimizer_history": [{"num_updates": step}],
        "extra_state": {"train_iterator": {"epoch": 3}, "previous_training_time": 600.0},
        "last_optimizer_state": {"state": state, "param_groups": [group]},
    }
