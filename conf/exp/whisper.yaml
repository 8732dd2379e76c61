# @package _global_
# Fine-tuning Whisper on a GPU, whole or with model.lora_rank. It needs the extra `whisper`.
defaults:
  - override /optim: adamw
  - override /schedule: fitted

exp_dir: exp/${recipe}/whisper
model:
  pretrained: openai/whisper-large-v3-turbo
  family: whisper
  head: own
  freeze_feature_extractor: false
  dropout: 0.0
loss:
  label_smoothing: 0.0
text:  # Whisper learns the style of your transcripts, so they stay as they are written.
  case: keep
  punctuation: keep
tokenizer:
  kind: char  # It only serves preparation, since Whisper keeps its own.
features:
  normalize: none
data:
  max_seconds: 30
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
  lr: ${asr.if:${model.lora_rank},2.0e-4,1.0e-5}
  weight_decay: 0.01
train:
  batch_seconds: 300
  clip_norm: 1.0
  max_steps: null
  max_epochs: 5
  log_every_steps: 20
  validate_every_steps: null
  validate_every_epochs: 1
decode:
  method: greedy
  beam: 5
  lm: null
  lexicon: null
