"""What a run writes about itself: metrics, events, status, TensorBoard and the progress bar."""
