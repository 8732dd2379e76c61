"""A seeded campaign of faults against real training processes: `python -m tests.campaign`."""
