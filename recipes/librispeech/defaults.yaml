# This recipe's defaults, over those of the dataclasses: icefall's conformer with Adam and Noam.
data:
  subset: 960h
optim:
  lr: 7.8125e-4  # Noam's peak for a factor of 5, a width of 512 and 80,000 steps
schedule:
  warmup_steps: 80000
