# @package _global_
# The tiny model with a transducer, trained on two views, for a CPU. Chosen on AN4's dev speakers.
defaults:
  - tiny
  - override /optim: madam
  - _self_

exp_dir: exp/${recipe}/tiny_transducer
model:
  attention_locality: 1.0
  joiner_dim: 96
  context_size: 1
loss:
  ctc_weight: 1.0
  consistency_weight: 0.2
  warmup_steps: 1000
tokenizer:
  kind: bpe
  vocab_size: 64
data:
  speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
  spec_augment:
    probability: 0.9
optim:
  lr: 2.0e-3
schedule:
  hold_steps: 2800
  decay_steps: 4000
train:
  batch_seconds: 16
  max_steps: 7000
  log_every_steps: 250
  validate_every_steps: 500
