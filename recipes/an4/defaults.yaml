# This recipe's defaults, chosen on the dev speakers.
defaults:
  - /exp/tiny@_global_
  - _self_
