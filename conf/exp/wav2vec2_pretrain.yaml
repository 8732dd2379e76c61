# @package _global_
# For pretrain.py: wav2vec 2.0 base, with the settings that fairseq trained it with on 64 GPUs.
defaults:
  - override /optim: adamw
  - override /schedule: linear

exp_dir: exp/${recipe}/wav2vec2_pretrain
features:
  kind: waveform
  normalize: none
data:
  speeds: [1.0]
  min_seconds: 1.0
optim:
  lr: 5.0e-4
  eps: 1.0e-6
  weight_decay: 0.01
schedule:
  warmup_steps: 32000
  decay_steps: 368000
train:
  batch_seconds: 5600
  clip_norm: null
  max_steps: 400000
  max_epochs: null
  validate_every_steps: 2000
  validate_every_epochs: null
  best_by: information
