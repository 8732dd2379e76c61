"""Running a training command under faults, and comparing it with a run that had none."""
