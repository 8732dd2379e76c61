# @package _global_
# The full-size conformer with a pruned transducer and consistency-regularised CTC.
defaults:
  - conformer
  - _self_

exp_dir: exp/${recipe}/transducer
model:
  decoder_layers: 0
  joiner_dim: 512
  context_size: 2
  prune_range: 5
loss:
  ctc_weight: 0.1
  consistency_weight: 0.02
  warmup_steps: 2000
tokenizer:
  vocab_size: 500
data:
  spec_augment:
    probability: 0.9
    time_masks: 10
    time_mask_fraction: 0.15
decode:
  method: modified_beam
  beam: 4
