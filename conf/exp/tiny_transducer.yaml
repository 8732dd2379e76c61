# @package _global_
# The tiny model with a transducer, trained on two views, for a CPU. Chosen on AN4's dev speakers.
defaults:
  - override /optim: muon
  - override /schedule: linear

exp_dir: exp/${recipe}/tiny_transducer
model:
  dim: 96
  heads: 4
  hidden_dim: 384
  layers: 4
  kernel_size: 7
  subsampling_channels: 32
  conv_norm: true
  attention_locality: 1.0
  shallow_start: true
  decoder_layers: 0
  joiner_dim: 96
  context_size: 1
  dropout: 0.1
loss:
  modified: true
  ctc_weight: 1.0
  consistency_weight: 0.2
  warmup_steps: 1000
tokenizer:
  kind: bpe
  vocab_size: 200  # on AN4, a piece for nearly each word
features:
  normalize: utterance
data:
  speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
  spec_augment:
    probability: 0.9
    time_warp: 0
    frequency_masks: 2
    frequency_mask_bins: 15
    time_masks: 10
    time_mask_frames: 10
    time_mask_fraction: 0.1
optim:
  lr: 4.0e-3
schedule:
  warmup_steps: 200
  decay_steps: 4800
train:
  batch_seconds: 16
  max_steps: 5000
  max_epochs: null
  log_every_steps: 250
  validate_every_steps: 500
  validate_every_epochs: null
checkpoint:
  every_steps: 500
  every_minutes: null  # so that the average is always of the same steps
decode:
  method: modified_beam
  average: 3
  beam: 8
  lm: train
