# @package _global_
# The tiny model on a short schedule, for the synthetic corpus of `asr demo`.
defaults:
  - tiny
  - _self_

exp_dir: exp/${recipe}/demo
tokenizer:
  kind: bpe
  vocab_size: 200  # room for each of the 25 words to be one piece
schedule:
  warmup_steps: 100
  hold_steps: 900
  decay_steps: 800
train:
  batch_seconds: 15
  max_steps: 1800
  log_every_steps: 100
  validate_every_steps: 300
