"""Running a model over a set: validation and decoding."""
