# @package _global_
# A Zipformer of under a million parameters with a transducer, for a CPU. Chosen on AN4's dev speakers.
defaults:
  - tiny_transducer
  - override /optim: scaled_adam
  - _self_

exp_dir: exp/${recipe}/tiny_zipformer
model:
  family: zipformer
  dropout: 0.05
  zipformer:
    downsampling_factor: [2, 4, 2]
    num_encoder_layers: [1]
    encoder_dim: [96]
    encoder_unmasked_dim: [96]
    feedforward_dim: [192]
    num_heads: [4]
    cnn_module_kernel: [7]
    query_head_dim: 16
    value_head_dim: 12
    pos_dim: 24
    front_end_channels: [4, 16, 16]
    warmup_steps: 60
loss:
  consistency_weight: ${asr.if:${model.pretrained},0.0,0.2}
  warmup_steps: ${asr.if:${model.pretrained},0,1000}
features:
  normalize: ${asr.if:${model.pretrained},none,utterance}
optim:
  lr: ${asr.if:${model.pretrained},0.0045,0.04}
  min_rms: 1.0e-5
train:
  clip_norm: null
