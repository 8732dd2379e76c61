"""Where the ranks of one attempt meet."""

import functools
import json
import os
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from asr_core.distributed import slurm
from asr_core.errors import Failed, Refused

STORE_FILE = "ASR_RENDEZVOUS_FILE"  # set by our launcher; torchrun sets MASTER_ADDR instead
PATIENCE = timedelta(hours=12)  # for torch. The roll call and the watchdog set the real limits.


def is_rank() -> bool:
    """Whether this process has been started as a rank: by torchrun, srun or our launcher."""
    has_store = "MASTER_ADDR" in os.environ or STORE_FILE in os.environ
    return has_store and "RANK" in os.environ and "WORLD_SIZE" in os.environ


def address() -> str:
    return os.environ.get(STORE_FILE) or "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)


def is_hosted_by_rank_0() -> bool:
    """If not, the store is a file, or torchrun's."""
    return STORE_FILE not in os.environ and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def require_address() -> None:
    if STORE_FILE not in os.environ and not os.environ.get("MASTER_PORT", "").isdigit():
        raise Refused("The ranks cannot meet: set MASTER_PORT to a free port of MASTER_ADDR.")


def fresh_store(rank: int, size: int) -> dist.Store:
    """A store that holds no addresses of ranks from an earlier attempt or sweep job.

    torchrun keeps its store across restarts, and its restart count can differ between nodes. So
    rank 0 draws a prefix, and hands it to each rank under a name which that rank has just drawn.
    """
    store, mine = connection(rank, "groups"), uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", mine)
        prefix = store.get(f"reply/{mine}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{mine}/joined/{other}"])]:
        for other in missing:
            if store.check([f"hello/{other}"]):
                store.set(f"reply/{store.get(f'hello/{other}').decode()}", mine)
        time.sleep(0.02)
    return dist.PrefixStore(mine, store)


def exchange(store: dist.Store, rank: int, size: int, value: Any) -> list[Any]:
    """Every rank's `value`, as JSON carries it, before there is a group to gather it."""
    store.set(f"exchange/{rank}", json.dumps(value))
    return [json.loads(each) for each in store.multi_get([f"exchange/{n}" for n in range(size)])]


@functools.cache
def connection(rank: int, purpose: str) -> dist.Store:
    """Each purpose has its own, since a connection serves nothing else while it waits for a key."""
    store: dist.Store
    if path := os.environ.get(STORE_FILE):
        store = dist.FileStore(path, -1)
        store.set_timeout(PATIENCE)
    else:
        is_host = rank == 0 and is_hosted_by_rank_0()
        try:
            store = dist.TCPStore(
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                is_master=is_host,
                timeout=PATIENCE,
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
            )
        except RuntimeError as error:
            if not is_host:
                raise
            cause = str(error).partition("\n")[0]
            raise Failed(
                f"Rank 0 cannot await the others at {address()}. Set MASTER_PORT to a free port. "
                f"torch says: {cause}"
            ) from error
    # Should two of SLURM's jobs come to the same port, their ranks still do not mix.
    return dist.PrefixStore(f"asr/{slurm.step()}/{purpose}", store)
