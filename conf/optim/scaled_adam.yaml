name: scaled_adam
lr: 0.045
