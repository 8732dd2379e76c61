"""Reading fairseq's checkpoints of wav2vec 2.0."""
