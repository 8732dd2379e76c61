# @package _global_
# For pretrain.py: going on from XLSR or another large model, with the options that those had.
defaults:
  - wav2vec2_pretrain
  - override /schedule: tri_stage
  - _self_

exp_dir: exp/${recipe}/xlsr_pretrain
model:
  dropout: 0.0
  feature_grad_scale: 1.0
loss:
  feature_weight: 0.0
  gumbel_floor: 0.1
data:
  crop_seconds: 20.0
optim:
  lr: 5.0e-5
schedule:  # a warm-up if the run starts at step 0, and then a constant rate
  warmup_steps: 5000
  hold_steps: 10000000
  final_scale: 1.0
train:
  batch_seconds: 1200
  max_steps: 850000  # XLSR-53 is at 800,000
  validate_every_steps: 1000
