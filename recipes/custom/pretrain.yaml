# The defaults of pretrain.py.
defaults:
  - /exp/wav2vec2_pretrain@_global_
  - _self_
