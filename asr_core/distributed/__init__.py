"""Distributed training: the rendezvous, the collectives, and the detection of lost ranks."""
