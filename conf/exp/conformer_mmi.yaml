# @package _global_
# icefall's conformer_mmi of 2021, without BatchNorm: LF-MMI alone, on 500 pieces. It needs k2.
defaults:
  - conformer
  - _self_

exp_dir: exp/${recipe}/conformer_mmi
model:
  decoder_layers: 0
loss:
  kind: mmi
  attention_weight: 0.0
tokenizer:
  vocab_size: 500
train:
  max_epochs: 150
decode:
  method: hlg
