# @package _global_
# Fine-tuning w2v-BERT 2.0 for any language, whole or with model.lora_rank. It needs the extra `pretrained`.
defaults:
  - override /optim: adamw
  - override /schedule: fitted

exp_dir: exp/${recipe}/w2v_bert
model:
  pretrained: facebook/w2v-bert-2.0
  layer_drop: 0.0
  mask_time: 0.0
  mask_channels: 0.0
tokenizer:
  kind: char
features:
  kind: waveform
  normalize: none
data:
  speeds: [1.0]
  spec_augment:
    probability: 0.5
    time_warp: 0
    frequency_masks: 2
    frequency_mask_bins: 15
    time_masks: 10
    time_mask_frames: 10
    time_mask_fraction: 0.1
optim:
  lr: ${asr.if:${model.lora_rank},5.0e-4,1.0e-5}
  weight_decay: 0.001
train:
  batch_seconds: 200
  clip_norm: 1.0
  max_steps: null
  max_epochs: 10
  log_every_steps: 20
  validate_every_steps: null
  validate_every_epochs: 1
decode:
  method: greedy
  lm: null
  lexicon: null
