# @package _global_
# The tiny model on a short schedule, for the synthetic corpus of `asr demo`.
defaults:
  - tiny
  - _self_

exp_dir: exp/${recipe}/demo
schedule:
  warmup_steps: 100
  hold_steps: 700
  decay_steps: 600
train:
  batch_seconds: 15
  max_steps: 1400
  log_every_steps: 100
  validate_every_steps: 200
