name: eden
warmup_steps: 500
initial_scale: 0.1
