"""Deciding how often the ranks are started again, and which of them."""

from asr_core.distributed.config import DistributedConfig

_LOSSES_BEFORE_LEAVING_OUT = 3


class RestartPolicy:
    """The count of restarts without progress, and the slots of the next start.

    A slot is a rank's index on the machine, and that of its GPU. A lost rank comes back at first,
    since most deaths are not its GPU's fault, and the same number of ranks gives the same weights.
    One that is lost at start after start is left out. That is final once the run has advanced
    without it.
    """

    def __init__(self, config: DistributedConfig) -> None:
        self.slots = list(range(config.nproc))
        self._config = config
        self._usable = self.slots  # those that the run has last advanced with
        self._losses: list[set[int]] = []  # the slots lost in each start since then

    @property
    def restarts(self) -> int:
        """The restarts since the last progress, including the one that is being considered."""
        return len(self._losses)

    @property
    def suspects(self) -> set[int]:
        """The slots that have been lost so often in a row that they should be left out."""
        # The last restart that is allowed should try it, but a single loss proves nothing.
        count = max(2, min(_LOSSES_BEFORE_LEAVING_OUT, self._config.max_restarts))
        return set.intersection(*self._losses[-count:]) if self.restarts >= count else set()

    def record_loss(self, lost: set[int], *, has_advanced: bool) -> None:
        """Count a start that has `lost` those slots, and choose the next one's."""
        if has_advanced:
            self._usable = self.slots
            self._losses = []
        self._losses.append(lost)
        remaining = [slot for slot in self._usable if slot not in self.suspects]
        self.slots = remaining if len(remaining) >= self._config.min_ranks else self._usable

    def record_missing_gpus(self, count: int) -> None:
        """Count a start that has found only `count` GPUs, which are then numbered afresh."""
        self._losses.append(set())
        self._usable = list(range(min(count, len(self._usable))))
        self.slots = self._usable

    def explain_giving_up(self) -> str | None:
        """Return why there is to be no further start, or None if there may be one."""
        config = self._config
        too_few = f"too few for distributed.min_ranks={config.min_ranks}"
        if len(self.slots) < min(config.min_ranks, config.nproc):
            return f"The GPUs that are left are {too_few}."
        if self.restarts <= config.max_restarts:
            return None
        reason = (
            f"The job has used up distributed.max_restarts={config.max_restarts} without a new "
            "checkpoint."
        )
        if self.suspects and self.suspects < set(self.slots):
            reason += f" The other ranks are {too_few}."
        return reason
