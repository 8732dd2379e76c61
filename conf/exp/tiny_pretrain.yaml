# @package _global_
# For pretrain.py: a wav2vec 2.0 of under a million parameters, for a CPU.
defaults:
  - wav2vec2_pretrain
  - _self_

exp_dir: exp/${recipe}/tiny_pretrain
model:
  style: large
  dim: 128
  heads: 4
  hidden_dim: 384
  layers: 4
  conv_channels: 48
  position_kernel: 32
  codes: 64
  final_dim: 64
  dropout: 0.0
  feature_grad_scale: 1.0
loss:
  mask_probability: 0.5
  mask_span: 5
  negatives: 50
  feature_weight: 0.0
  diversity_weight: 0.5
  gumbel_decay: 0.9995
optim:
  lr: 1.5e-3
schedule:
  warmup_steps: 300
  decay_steps: 3700
train:
  batch_seconds: 40
  clip_norm: 5.0
  max_steps: 4000
  validate_every_steps: 250
