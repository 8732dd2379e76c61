"""What the drill tells one start of a recipe."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

UPDATES, SAVE_EVERY, VALIDATE_EVERY = 6, 2, 4
DEV_UTTERANCES = 32


@dataclass(frozen=True)
class Orders:
    exp_dir: str  # its parent is the drill's scratch folder
    parent: int  # the drill's pid
    settings: dict[str, Any] = field(default_factory=dict)  # over the user's, by dotted key
    steady: bool = False  # fp32, no random draws in the model, and weights that stay as they are
    fault: str | None = None  # a kill in an "update", a "save" or a "validation"; or a "stop"
    room_mb: float | None = None  # what the last rank may take in an update, beyond what it has
    examine: bool = False  # experiment on the loss, in place of training

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Orders":
        return cls(**json.loads(text))
