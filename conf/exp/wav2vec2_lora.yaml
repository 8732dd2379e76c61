# @package _global_
# As wav2vec2_quick, but with low-rank adapters. It needs the extra `lora`.
defaults:
  - wav2vec2_quick
  - _self_

exp_dir: exp/${recipe}/wav2vec2_lora
model:
  lora_rank: 8
optim:
  lr: 5.0e-4
