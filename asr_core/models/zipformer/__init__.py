"""The Zipformer (Yao et al., 2024), offline and causal, and icefall's checkpoints of it.

An utterance's output and gradient are those that icefall gives for that utterance alone.
"""
