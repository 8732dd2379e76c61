# @package _global_
# Fine-tuning the model of tiny_pretrain on minutes of speech, on a CPU.
defaults:
  - wav2vec2
  - _self_

exp_dir: exp/${recipe}/tiny_finetune
model:
  pretrained: exp/${recipe}/tiny_pretrain
  freeze_updates: 0
  layer_drop: 0.0
  mask_time: 0.15
  mask_channels: 0.0
data:
  speeds: [0.9, 1.0, 1.1]
optim:
  lr: 3.0e-3
schedule:
  warmup_steps: 200
  hold_steps: 800
  decay_steps: 1000
train:
  batch_seconds: 16
  max_steps: 2000
  validate_every_steps: 250
