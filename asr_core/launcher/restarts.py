"""Deciding how often the ranks are started again, and which of them."""

from asr_core.distributed.config import DistributedConfig


class RestartPolicy:
    """The count of restarts without progress, and the slots of the next start.

    A slot is a rank's index on the machine, and that of its GPU. A lost rank comes back at first,
    since most deaths are not its GPU's fault, and the same number of ranks gives the same weights.
    One that is lost again before the run has advanced is left out. If the run then advances, that
    is final. If it does not, the cause lies elsewhere, such as in a batch, and the rank returns.
    """

    def __init__(self, config: DistributedConfig) -> None:
        self.slots = list(range(config.nproc))
        self._config = config
        self._usable = self.slots  # those that the run has last advanced with
        self._losses: list[set[int]] = []  # the slots lost in each start since then
        self._suspects: set[int] = set()  # the first to be lost twice in a row since then

    @property
    def restarts(self) -> int:
        """The restarts since the last progress, including the one that is being considered."""
        return len(self._losses)

    def record_loss(self, lost: set[int], *, has_advanced: bool) -> None:
        """Count a start that has `lost` those slots, and choose the next one's."""
        if has_advanced:
            self._usable = self.slots
            self._losses = []
            self._suspects = set()
        self.slots = self._usable
        if self._losses and not self._suspects:
            self._suspects = lost & self._losses[-1]
            if self._may_leave_out(self._suspects):
                self.slots = [slot for slot in self._usable if slot not in self._suspects]
        self._losses.append(lost)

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
        if self._suspects < set(self._usable) and not self._may_leave_out(self._suspects):
            reason += f" The other ranks are {too_few}."
        return reason

    def _may_leave_out(self, slots: set[int]) -> bool:
        return not slots or len(self._usable) - len(slots) >= self._config.min_ranks
