# @package _global_
# Adapting the smallest Whisper to little data, on a CPU.
defaults:
  - whisper
  - _self_

exp_dir: exp/${recipe}/whisper_quick
model:
  pretrained: openai/whisper-tiny
optim:
  lr: ${asr.if:${model.lora_rank},1.0e-3,5.0e-5}
train:
  batch_seconds: 40
  max_steps: 300
  max_epochs: null
  validate_every_steps: 300
  validate_every_epochs: null
