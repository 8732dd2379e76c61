"""What a survivor does when another rank is lost: it says so, and saves the last update."""

from asr_core.checkpoint.store import Store
from asr_core.distributed.group import current_rank
from asr_core.distributed.loss import PeerLost
from asr_core.records import recovery
from asr_core.records.journal import Records
from asr_core.run.heartbeat import Heartbeat
from asr_core.storage.locks import LockBusy
from asr_core.trainer.saver import Saver


def rescue(
    error: PeerLost, step: int, saver: Saver | None, heartbeat: Heartbeat, records: Records
) -> None:
    """Record a loss, and save what this rank holds.

    `PeerLost` comes only from a collective or from between two micro-batches, where the state is
    that of a whole update. The survivors may differ by one update, and then the later one counts.

    Args:
        error: The loss, with its cause.
        step: The last update that this rank has made.
        saver: The run's saver, or None if the start has not come so far.
        heartbeat: This rank's link to the others.
        records: This rank's records.
    """
    exp_dir = records.exp_dir
    if heartbeat.has_found_loss:
        message = str(error)
        if saver and saver.is_sharded:
            saved = max(Store(exp_dir).steps(), default=0)
            message += (
                " With distributed.shard_optimizer=true no other rank holds its part of the "
                f"optimizer's state, so the run goes back to its last checkpoint, at step {saved}."
            )
        recovery.announce(exp_dir, step, recovery.RANK_LOST, message)
    if saver is None or saver.is_sharded:
        return
    rank = current_rank()
    try:
        records.sync()
        has_saved = saver.save_alone(lambda: heartbeat.is_superseded)
    except Exception as failure:  # Whatever it is, another survivor may fare better.
        cause = "another is still writing." if isinstance(failure, LockBusy) else failure
        message = f"Rank {rank} could not save this step: {cause}"
        recovery.announce(exp_dir, step, recovery.RESCUE_FAILED, message, rank=rank)
        return
    if has_saved:
        message = f"Rank {rank} has saved {Store(exp_dir).path(step)}."
        details = {"rank": rank, "update": records.last_update}
        recovery.announce(exp_dir, step, recovery.RESCUED, message, **details)
