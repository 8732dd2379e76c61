from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch.distributed as dist

from asr_core.distributed import rendezvous


def test_a_restart_on_torchruns_store_sees_no_address_of_the_attempt_before(monkeypatch):
    """With a stale address a rank fails to reconnect only sometimes, so whole runs may miss it."""
    lasting = dist.HashStore()
    monkeypatch.setattr(rendezvous, "connect_to_store", lambda rank, purpose: lasting)
    for attempt in (b"first", b"second"):
        with ThreadPoolExecutor(3) as pool:
            stores = list(pool.map(partial(rendezvous.open_fresh_store, size=3), range(3)))
        assert not any(store.check(["address"]) for store in stores)
        stores[0].set("address", attempt)
        assert [store.get("address") for store in stores] == [attempt] * 3
