data:
  test: []
tokenizer:
  kind: char
features:
  normalize: utterance
optim:
  lr: 2.0e-3
schedule:
  warmup_steps: 300
train:
  batch_seconds: 30
