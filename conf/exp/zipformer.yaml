# @package _global_
# icefall's Zipformer with a pruned transducer and CTC. With model.pretrained, icefall's fine-tuning.
defaults:
  - override /optim: scaled_adam
  - override /schedule: eden

exp_dir: exp/${recipe}/zipformer
model:
  family: zipformer
  zipformer:
    size: M
  shallow_start: false
  decoder_layers: 0
  joiner_dim: 512
  context_size: 2
  dropout: 0.1
loss:
  ctc_weight: 0.2
  warmup_steps: ${asr.if:${model.pretrained},0,2000}
tokenizer:
  kind: unigram
  vocab_size: 500
features:
  normalize: none
data:
  speeds: [0.9, 1.0, 1.1]
  spec_augment:
    probability: 0.9
    time_warp: 80
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 10
    time_mask_frames: 100
    time_mask_fraction: 0.15
optim:
  lr: ${asr.if:${model.pretrained},0.0045,0.045}
  min_rms: 1.0e-5
schedule:
  warmup_steps: ${asr.if:${model.pretrained},100,500}
train:
  batch_seconds: ${asr.if:${model.pretrained},300,3456}  # From scratch, Eden's epochs are icefall's.
  clip_norm: null
  max_epochs: ${asr.if:${model.pretrained},20,150}  # One of icefall's epochs holds all three speeds.
  max_steps: null
  validate_every_epochs: 1
  validate_every_steps: null
decode:
  method: modified_beam
  beam: 4
  lm: null
  lexicon: null
