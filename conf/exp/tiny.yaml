# @package _global_
# About a million parameters, for a CPU.
defaults:
  - override /optim: adam
  - override /schedule: tri_stage

exp_dir: exp/${recipe}/tiny
model:
  dim: 96
  heads: 4
  hidden_dim: 384
  layers: 4
  kernel_size: 7
  subsampling_channels: 32
  conv_norm: true
  attention_locality: 4.0
  shallow_start: true
  decoder_layers: 0
  dropout: 0.1
loss:
  attention_weight: 0.3  # for when model.decoder_layers is raised
tokenizer:
  kind: char
features:
  normalize: utterance
data:
  speeds: [0.9, 1.0, 1.1]
  spec_augment:
    probability: 0.5
    time_warp: 0
    frequency_masks: 2
    frequency_mask_bins: 15
    time_masks: 10
    time_mask_frames: 10
    time_mask_fraction: 0.1
optim:
  lr: 1.0e-3
schedule:
  warmup_steps: 200
  hold_steps: 2800
  decay_steps: 2000
  final_scale: 0.02
train:
  batch_seconds: 30
  max_steps: 5000
  max_epochs: null
  validate_every_steps: 250
  validate_every_epochs: null
