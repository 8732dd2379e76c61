"""Pretraining wav2vec 2.0 with its contrastive objective."""
