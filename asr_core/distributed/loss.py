"""The loss of a rank: its errors, and the notice by which the survivors learn of it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from asr_core.errors import Failed
from asr_core.storage import files


class PeerLost(Failed):
    """The loss of contact with another rank, which has reported the cause itself if it could."""


class PeerSilent(PeerLost):
    """The loss of a rank that the watchdog has found. Its exit status does not tell the cause."""


@dataclass(frozen=True)
class RankLoss:
    """A survivor's finding that the ranks cannot go on together.

    Attributes:
        message: The cause, in words.
        is_by_watchdog: Whether a timeout has shown it, and not a broken connection.
        frozen: A rank that is to be killed if it is still there, so that it holds no lock or GPU.
    """

    message: str
    is_by_watchdog: bool = False
    frozen: int | None = None

    def as_error(self) -> PeerLost:
        """Return the error that ends a survivor's work."""
        return PeerSilent(self.message) if self.is_by_watchdog else PeerLost(self.message)


class Notice:
    """The file at `path`, in which the first rank to find a loss tells the others."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_own = False  # whether this rank has posted it

    def post(self, loss: RankLoss) -> None:
        """Write `loss`, unless a rank has posted one already."""
        # On a full disk the others learn of the loss when this rank exits.
        with suppress(OSError), self._path.open("x") as file:
            self.is_own = True
            file.write(json.dumps(asdict(loss)))

    def read(self) -> RankLoss | None:
        """Return the loss that has been posted, if there is one."""
        posted = files.read_json_or(self._path, None)
        return RankLoss(**posted) if posted else None
