"""The start of a run: finding what it resumes from, then building and restoring the model."""
