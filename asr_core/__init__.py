"""Speech-recognition training that survives running out of memory, crashes and pre-emption."""

__version__ = "0.10.0"
