# @package _global_
# icefall's full-size conformer of 2021, without BatchNorm and trained with Madam.
defaults:
  - override /optim: madam
  - override /schedule: gloam

exp_dir: exp/${recipe}/conformer
model:
  dim: 512
  heads: 8
  hidden_dim: 2048
  layers: 12
  kernel_size: 31
  subsampling_channels: 512
  conv_norm: false
  attention_locality: 0.0
  shallow_start: false
  decoder_layers: 6
  dropout: 0.1
loss:
  attention_weight: 0.7
  label_smoothing: 0.1
tokenizer:
  kind: unigram
  vocab_size: 5000
features:
  normalize: none
data:
  speeds: [0.9, 1.0, 1.1]
  spec_augment:
    probability: 0.5
    time_warp: 80
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 2
    time_mask_frames: 100
    time_mask_fraction: 0.2
optim:
  lr: 5.0e-4
  limit_grad_factor: .inf
schedule:
  warmup_steps: 40000
  epoch_length: 3  # one of icefall's epochs holds all three speeds
train:
  batch_seconds: 1400
  max_epochs: 60
  max_steps: null
  validate_every_epochs: 1
  validate_every_steps: null
