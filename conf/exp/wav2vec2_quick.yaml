# @package _global_
# Adapting an English model that can spell already, to little data, on a CPU.
defaults:
  - wav2vec2
  - _self_

exp_dir: exp/${recipe}/wav2vec2_quick
model:
  pretrained: facebook/wav2vec2-base-960h
  head: own
  freeze_updates: 0
  mask_time: 0.1
  mask_channels: 0.0
optim:
  lr: 5.0e-5
schedule:
  warmup_steps: 20
  hold_steps: 130
  decay_steps: 150
train:
  batch_seconds: 10
  max_steps: 300
  log_every_steps: 20
  validate_every_steps: 300
