"""Making a group's world through PyTorch's store."""

import hashlib
import time

import torch.distributed as dist

import gdr_transport as gdrt


def join(store: dist.Store, rank: int, size: int, timeout: float) -> gdrt.World:
    """Return a world with a context of its own, so that no other group's receive can match its messages."""
    return gdrt.World.with_all_gather(rank, size, lambda ours: _all_gather(store, rank, size, ours, timeout))


def _all_gather(store: dist.Store, rank: int, size: int, ours: bytes, timeout: float) -> list[bytes]:
    """Return every rank's address.

    The store may still have those of an earlier group of this name, from before a restart or a `destroy_process_group`.
    So each rank says which table it has seen. Only one that is here now can have seen this rank's new address.
    """
    addresses, digests = ([f"gdrt/{name}/{it}" for it in range(size)] for name in ("address", "seen"))
    began = time.monotonic()
    store.set(addresses[rank], ours)
    while True:
        digest = None
        if store.check(addresses):
            table: list[bytes] = store.multi_get(addresses)
            digest = hashlib.sha256(b"".join(table)).digest()
            store.set(digests[rank], digest)
            if store.check(digests) and all(it == digest for it in store.multi_get(digests)):
                return table
        waited = time.monotonic() - began
        if waited > timeout:
            keys = digests if digest else addresses
            late = [
                it for it, key in enumerate(keys) if not store.check([key]) or (digest and store.get(key) != digest)
            ]
            raise dist.DistStoreError(f"gdrt: the group's ranks {late} have not joined it within {timeout} s")
        time.sleep(min(0.001 + waited / 8, 0.25))
