name: epoch_decay
decay_per_epoch: 0.75
first_decay_epoch: 3
