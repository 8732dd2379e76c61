"""Resuming a run without paying for the start that would stop half-way."""

import shutil


def rewound(run, step, folder):
    """Return a copy of `run` in `folder`, without its checkpoints after `step`."""
    copy = run.copy(folder)
    for later in copy.steps:
        if later > step:
            shutil.rmtree(copy.checkpoint(later))
    assert copy.steps[-1] == step
    return copy
