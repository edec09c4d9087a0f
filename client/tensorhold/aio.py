"""The client for asyncio. Every method has the name and the arguments that it has in the blocking client.

async with await tensorhold.aio.connect(address) as store:
    frames = await store.put("frames", batch, layout="NHWC")
    mean = await frames.mean(axis="NHW")
"""

from tensorhold._api.aio import AsyncEvent, AsyncKernel, AsyncStore, AsyncTensor, AsyncWatch, connect, embedded

Store = AsyncStore
Tensor = AsyncTensor
Watch = AsyncWatch
Kernel = AsyncKernel
Event = AsyncEvent

__all__ = ["Event", "Kernel", "Store", "Tensor", "Watch", "connect", "embedded"]
