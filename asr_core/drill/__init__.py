"""Running a training command under faults, and comparing it with a run that had none.

`trials` drives the drill from outside. Each job runs the user's script through `probed`, whose
`probes` inject the faults and log each update. `comparison` judges a run against its reference, and
`causes` and `diagnosis` explain a difference.
"""
