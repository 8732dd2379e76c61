# @package _global_
# Fine-tuning Parakeet CTC, RNN-T or TDT, whole or with model.lora_rank. It needs the extra `pretrained`.
defaults:
  - override /optim: adamw
  - override /schedule: fitted

exp_dir: exp/${recipe}/parakeet
model:
  pretrained: nvidia/parakeet-ctc-0.6b
  layer_drop: 0.0
  mask_time: 0.0
  mask_channels: 0.0
text:
  case: lower  # For a model that writes capitals, keep is right if your transcripts have them too.
tokenizer:  # These pieces extend the model's own, or replace them for another alphabet.
  kind: bpe
  vocab_size: 256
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
  lr: ${asr.if:${model.lora_rank},3.0e-4,2.0e-5}
  weight_decay: 0.001
train:
  batch_seconds: 300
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
