"""The options that the drill passes to the probes in one start of a recipe."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

UPDATES = 6
SAVE_EVERY = 2
VALIDATE_EVERY = 4
DEV_UTTERANCES = 32


@dataclass(frozen=True)
class ProbeOptions:
    """The probes' instructions for one start of a job.

    Attributes:
        exp_dir: The run's folder. Its parent is the drill's scratch folder.
        parent: The drill's process id. The job dies with that process.
        settings: Config values that replace the user's, by dotted key.
        deterministic: Train in fp32, without random draws in the model, and undo each change of
            the weights.
        fault: Where to kill the job: "update", "save" or "validation". "stop" sends SIGTERM.
        headroom_mb: The memory that the last rank may take in an update, beyond what it has.
        diagnose: Experiment on the loss instead of training.
    """

    exp_dir: str
    parent: int
    settings: dict[str, Any] = field(default_factory=dict)
    deterministic: bool = False
    fault: str | None = None
    headroom_mb: float | None = None
    diagnose: bool = False

    def to_json(self) -> str:
        """Return the options as one argument for a command line."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ProbeOptions":
        """Read the options from the `text` that `to_json` has returned."""
        return cls(**json.loads(text))
