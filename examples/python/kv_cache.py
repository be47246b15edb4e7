"""A prefill process hands the pages of each request's KV cache to a decode process, which fetches them by itself.

Run it with `gdrt run -n 2 python kv_cache.py`. With no GPU it uses host memory.
"""

import asyncio
import itertools

import torch

import gdr_transport as gdrt

PAGES, PAGE_SHAPE = 64, (16, 8, 128)
PROMPT_PAGES = (20, 7, 31, 12, 26, 3)
KEY, PAGE_TABLE = 0, 1
# A request's notification has this tag plus the request's number.
FETCHED = 100

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def contents(request: int, count: int) -> torch.Tensor:
    """Stand in for the keys and values of a prompt."""
    return (torch.arange(count, device=DEVICE) + 100 * request).view(-1, 1, 1, 1).half().expand(-1, *PAGE_SHAPE)


async def prefill(context: gdrt.Context, decoder: gdrt.Endpoint, cache: torch.Tensor) -> None:
    """Compute each prompt into free pages, and take those back once the decoder has read them."""
    free, has_freed = set(range(PAGES)), asyncio.Condition()

    async def serve(request: int, count: int) -> None:
        async with has_freed:
            await has_freed.wait_for(lambda: len(free) >= count)
            pages = [free.pop() for _ in range(count)]
        table = torch.tensor(pages, device=DEVICE)
        cache[table] = contents(request, count)
        # The table leaves after the kernels that fill its pages, since it is on their stream.
        await decoder.isend(table, PAGE_TABLE, word=request)
        await decoder.irecv(bytearray(), FETCHED + request)
        async with has_freed:
            free.update(pages)
            has_freed.notify_all()

    async with context.expose(cache) as region:
        await decoder.isend(region.key, KEY)
        await asyncio.gather(*itertools.starmap(serve, enumerate(PROMPT_PAGES)))


async def decode(prefiller: gdrt.Endpoint, cache: torch.Tensor) -> None:
    """Fetch each request's pages into pages of this side's choice."""
    key, table = bytearray(32), torch.empty(PAGES, dtype=torch.int64)
    await prefiller.irecv(key, KEY)
    remote = prefiller.attach(key)
    for _ in PROMPT_PAGES:
        told = await prefiller.irecv(table, PAGE_TABLE)
        request, theirs = told.word, table[: told.nbytes // table.itemsize]
        ours = torch.randperm(PAGES)[: len(theirs)]
        got = await remote.iget(cache, block=cache[0].nbytes, local=ours, remote=theirs, notify=FETCHED + request)
        torch.testing.assert_close(cache[ours], contents(request, len(ours)))
        print(f"request {request}: {len(ours)} pages by {got.path}")


async def main() -> None:
    """Prefill on rank 0 and decode on rank 1."""
    world = gdrt.World.join()
    peer = await world.endpoint_async(1 - world.rank)
    cache = torch.zeros(PAGES, *PAGE_SHAPE, dtype=torch.half, device=DEVICE)
    await (prefill(world.context, peer, cache) if world.rank == 0 else decode(peer, cache))
    await world.barrier_async()


if __name__ == "__main__":
    asyncio.run(main())
