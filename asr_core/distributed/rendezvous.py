"""The key-value store through which the ranks of one attempt find each other."""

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

STORE_FILE = "ASR_RENDEZVOUS_FILE"  # Our launcher sets this, where torchrun sets MASTER_ADDR.
TORCH_TIMEOUT = timedelta(hours=12)  # The roll call and the watchdog set the real limits.


def is_rank() -> bool:
    """Return whether torchrun, srun or our launcher has started this process as a rank."""
    has_store = "MASTER_ADDR" in os.environ or STORE_FILE in os.environ
    return has_store and "RANK" in os.environ and "WORLD_SIZE" in os.environ


def has_agent() -> bool:
    """Return whether our launcher or torchrun runs this rank, and sends it SIGTERM after a loss."""
    return STORE_FILE in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def get_address() -> str:
    """Return the path of the store's file, or its host and port."""
    return os.environ.get(STORE_FILE) or "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)


def is_hosted_by_rank_0() -> bool:
    """Return whether rank 0 serves the store. Otherwise it is a file, or torchrun serves it."""
    return STORE_FILE not in os.environ and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def require_address() -> None:
    """Refuse to start if the environment does not say where the store is."""
    if STORE_FILE not in os.environ and not os.environ.get("MASTER_PORT", "").isdigit():
        raise Refused("The ranks cannot meet: set MASTER_PORT to a free port of MASTER_ADDR.")


def open_fresh_store(rank: int, size: int) -> dist.Store:
    """Return a store that holds no addresses of ranks from an earlier attempt or sweep job.

    torchrun keeps its store across restarts, and its restart count can differ between nodes. So
    rank 0 draws a key prefix, and hands it to each other `rank` of the `size` under a token which
    that rank has just drawn.
    """
    store = connect_to_store(rank, "groups")
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", token)
        prefix = store.get(f"reply/{token}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{token}/joined/{other}"])]:
        for other in missing:
            if store.check([f"hello/{other}"]):
                other_token = store.get(f"hello/{other}").decode()
                store.set(f"reply/{other_token}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store)


def exchange(store: dist.Store, rank: int, size: int, value: Any) -> list[Any]:
    """Return every rank's `value`, before there is a process group to gather it.

    Args:
        store: The result of `open_fresh_store`.
        rank: The rank of this process.
        size: The number of ranks.
        value: Anything that JSON can hold.
    """
    store.set(f"exchange/{rank}", json.dumps(value))
    return [json.loads(each) for each in store.multi_get([f"exchange/{n}" for n in range(size)])]


@functools.cache
def connect_to_store(rank: int, purpose: str) -> dist.Store:
    """Return the connection that `rank` uses for `purpose`, opening it at the first call.

    Each purpose has its own, since a connection serves nothing else while it waits for a key.
    """
    store: dist.Store
    path = os.environ.get(STORE_FILE)
    if path:
        store = dist.FileStore(path, -1)
        store.set_timeout(TORCH_TIMEOUT)
    else:
        is_host = rank == 0 and is_hosted_by_rank_0()
        try:
            store = dist.TCPStore(
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                is_master=is_host,
                timeout=TORCH_TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
            )
        except RuntimeError as error:
            if not is_host:
                raise
            cause = str(error).partition("\n")[0]
            raise Failed(
                f"Rank 0 cannot await the others at {get_address()}. Set MASTER_PORT to a free "
                f"port. torch says: {cause}"
            ) from error
    # Should two of SLURM's jobs come to the same port, their ranks still do not mix.
    return dist.PrefixStore(f"asr/{slurm.step()}/{purpose}", store)
