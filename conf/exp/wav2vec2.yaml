# @package _global_
# Fine-tuning wav2vec 2.0 or XLSR on some tens of hours. It needs the extra `wav2vec2`.
defaults:
  - override /optim: adam
  - override /schedule: tri_stage

exp_dir: exp/${recipe}/wav2vec2
model:
  pretrained: facebook/wav2vec2-base
  head: new
  freeze_updates: 2000
  dropout: 0.1
tokenizer:
  kind: char
features:
  kind: waveform
  normalize: none
data:
  speeds: [1.0]
optim:
  lr: 5.0e-5
  eps: 1.0e-8
schedule:
  warmup_steps: 2000
  hold_steps: 8000
  decay_steps: 10000
  final_scale: 0.05
train:
  batch_seconds: 400
  max_steps: 20000
  max_epochs: null
  log_every_steps: 50
  validate_every_steps: 1000
  validate_every_epochs: null
decode:
  method: greedy
  average: 1
