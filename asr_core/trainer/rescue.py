"""What a survivor does when another rank is lost: it says so, and saves the last update."""

from functools import partial

from asr_core.checkpoint.store import Store
from asr_core.distributed import rendezvous
from asr_core.distributed.group import current_rank
from asr_core.distributed.loss import PeerLost
from asr_core.errors import Ended, Stopped
from asr_core.records import recovery
from asr_core.records.journal import Records
from asr_core.run.heartbeat import Heartbeat
from asr_core.storage.locks import LockBusy
from asr_core.system import processes
from asr_core.trainer.saver import Saver


def rescue(
    error: PeerLost, step: int, saver: Saver | None, heartbeat: Heartbeat, records: Records
) -> Ended:
    """Record a loss, save what this rank holds, and return how the rank is to end.

    `PeerLost` comes only from a collective or from between two micro-batches, where the state is
    that of a whole update. The survivors may differ by one update, and then the later one counts.

    Args:
        error: The loss, with its cause.
        step: The last update that this rank has made.
        saver: The run's saver, or None if the start has not come so far.
        heartbeat: This rank's link to the others.
        records: This rank's records.
    """
    if heartbeat.has_found_loss:
        message = str(error)
        if saver and saver.is_sharded:
            saved = Store(records.exp_dir).last_step()
            message += (
                " With distributed.shard_optimizer=true no other rank holds its part of the "
                f"optimizer's state, so the run goes back to its last checkpoint, at step {saved}."
            )
        recovery.announce(records.exp_dir, step, recovery.RANK_LOST, message)
    if saver and not saver.is_sharded:
        _save(step, saver, heartbeat, records)
    name = processes.stop_signal()
    if name and not rendezvous.has_agent():
        return Stopped(f"Received {name}. {error}")
    return error


def _save(step: int, saver: Saver, heartbeat: Heartbeat, records: Records) -> None:
    rank = current_rank()
    announce = partial(recovery.announce, records.exp_dir, step, rank=rank)
    # This precedes the checkpoint, since it may have the only copy of the step's metrics.
    message = f"Rank {rank} saves {Store(records.exp_dir).path(step)}."
    before_writing = partial(announce, recovery.RESCUE, message, update=records.last_update)
    try:
        records.sync()
        saver.save_alone(lambda: heartbeat.is_superseded, before_writing)
    except Exception as failure:  # Whatever it is, another survivor may fare better.
        cause = "another is still writing." if isinstance(failure, LockBusy) else failure
        announce(recovery.RESCUE_FAILED, f"Rank {rank} could not save this step: {cause}")
