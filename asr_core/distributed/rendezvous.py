"""Where the ranks of one attempt meet."""

import functools
import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from asr_core.errors import Failed

STORE_FILE = "ASR_RENDEZVOUS_FILE"  # set by our launcher; torchrun sets MASTER_ADDR instead
PATIENCE = timedelta(hours=12)
_JOIN_SECONDS = 1800


def is_rank() -> bool:
    """Whether torchrun or our launcher started this process."""
    has_store = "MASTER_ADDR" in os.environ or STORE_FILE in os.environ
    return has_store and "RANK" in os.environ and "WORLD_SIZE" in os.environ


def fresh_store(rank: int, size: int) -> dist.Store:
    """A store that holds no addresses of ranks from an earlier attempt or sweep job.

    torchrun keeps its store across restarts, and its restart count can differ between nodes. So
    rank 0 draws a prefix, and hands it to each rank under a name which that rank has just drawn.
    """
    store, mine = _shared_store(size), uuid.uuid4().hex
    if rank > 0:
        store.set(f"asr/hello/{rank}", mine)
        store.wait([f"asr/reply/{mine}"], timedelta(seconds=_JOIN_SECONDS))
        prefix = store.get(f"asr/reply/{mine}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    deadline, missing = time.monotonic() + _JOIN_SECONDS, list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{mine}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise Failed(f"Ranks {missing} did not join within {_JOIN_SECONDS} s.")
        for other in missing:
            if store.check([f"asr/hello/{other}"]):
                store.set(f"asr/reply/{store.get(f'asr/hello/{other}').decode()}", mine)
        time.sleep(0.02)
    return dist.PrefixStore(mine, store)


@functools.cache
def _shared_store(size: int) -> dist.Store:
    if path := os.environ.get(STORE_FILE):
        return dist.FileStore(path, size)
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store
