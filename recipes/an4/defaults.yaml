# This recipe's defaults: the tiny model, with settings chosen on the dev speakers.
defaults:
  - /exp/tiny@_global_
  - override /optim: adamw
  - _self_

exp_dir: exp/${recipe}/default
model:
  attention_locality: 1.0
  decoder_layers: 2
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
  hold_steps: 5300
  decay_steps: 5500
train:
  batch_seconds: 16
  max_steps: 11000
  log_every_steps: 250
  validate_every_steps: 500
decode:
  method: prefix_beam
  lm: train
  lexicon: lm
