"""The client for asyncio. Every method has the name and the arguments that it has in the blocking client.

async with await tensorhold.aio.connect(address) as store:
    frames = await store.put("frames", batch, layout="NHWC")
    mean = await frames.mean(axis="NHW")
"""

from tensorhold._api.aio import (
    AsyncEvent,
    AsyncKernel,
    AsyncOpenRelease,
    AsyncRelease,
    AsyncShardedTensor,
    AsyncStore,
    AsyncTensor,
    AsyncWatch,
    connect,
    embedded,
)

Store = AsyncStore
Tensor = AsyncTensor
Watch = AsyncWatch
Kernel = AsyncKernel
Event = AsyncEvent
Release = AsyncRelease
OpenRelease = AsyncOpenRelease
ShardedTensor = AsyncShardedTensor

__all__ = [
    "Event",
    "Kernel",
    "OpenRelease",
    "Release",
    "ShardedTensor",
    "Store",
    "Tensor",
    "Watch",
    "connect",
    "embedded",
]
