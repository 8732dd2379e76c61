# This recipe's defaults: the tiny model, which trains on a CPU. Most corpora want a pretrained one.
defaults:
  - /exp/tiny@_global_
  - _self_

exp_dir: exp/${recipe}/default
text:
  punctuation: remove
