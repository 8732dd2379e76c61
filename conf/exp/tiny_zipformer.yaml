# @package _global_
# tiny_transducer with a Zipformer of under a million parameters, for a CPU. Chosen on AN4's dev speakers.
# It keeps that preset's Muon, which on so little data learns faster than ScaledAdam.
defaults:
  - tiny_transducer
  - _self_

exp_dir: exp/${recipe}/tiny_zipformer
model:
  family: zipformer
  dropout: ${asr.if:${model.pretrained},0.05,0.0}
  zipformer:
    downsampling_factor: [2, 4, 2]
    num_encoder_layers: [1]
    encoder_dim: [96]
    encoder_unmasked_dim: [96]
    feedforward_dim: [256]
    num_heads: [4]
    cnn_module_kernel: [7]
    query_head_dim: 16
    value_head_dim: 12
    pos_dim: 24
    front_end_channels: [8, 16, 32]
    warmup_steps: 60
loss:
  consistency_weight: ${asr.if:${model.pretrained},0.0,0.2}
  warmup_steps: ${asr.if:${model.pretrained},0,1000}
features:
  normalize: ${asr.if:${model.pretrained},none,utterance}
optim:
  lr: ${asr.if:${model.pretrained},3.0e-4,3.5e-3}
schedule:
  decay_steps: 3500
train:
  max_steps: 3700
