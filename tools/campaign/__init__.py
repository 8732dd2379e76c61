"""The small disk of the fault campaign."""
