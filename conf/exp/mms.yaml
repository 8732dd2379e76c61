# @package _global_
# Training the adapter of MMS for text.language, which may be new to it. It needs the extra `pretrained`.
defaults:
  - override /optim: adamw
  - override /schedule: fitted

exp_dir: exp/${recipe}/mms
model:
  pretrained: facebook/mms-1b-all
  adapter_only: true
  layer_drop: 0.0
  mask_time: 0.05
  mask_channels: 0.0
text:
  case: lower
tokenizer:
  kind: char
features:
  kind: waveform
  normalize: none
data:
  speeds: [1.0]
optim:
  lr: ${asr.if:${model.adapter_only},1.0e-3,5.0e-5}
  weight_decay: 0.0
train:
  batch_seconds: 120
  clip_norm: 1.0
  max_steps: null
  max_epochs: 5
  log_every_steps: 20
  validate_every_steps: null
  validate_every_epochs: 1
decode:
  method: greedy
  lm: null
  lexicon: null
