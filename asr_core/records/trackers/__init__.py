"""Experiment trackers: MLflow and Weights & Biases.

Training never calls a tracker. For each one, `processes` starts a `sender`, which reads the run's
own records through a `feed`, and sends whatever the tracker lacks. So the records are the queue,
and neither a kill nor an outage loses a step.
"""
