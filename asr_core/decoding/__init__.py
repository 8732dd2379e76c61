"""From log-probabilities to words, and from words to error rates."""
