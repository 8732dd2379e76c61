"""The step number that marks a memory probe."""

PROBE_STEP = 1 << 40  # This comes after any step at which layers are unfrozen.
