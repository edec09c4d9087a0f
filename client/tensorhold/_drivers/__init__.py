"""How one definition of an operation serves both the blocking and the asyncio client.

An operation is a coroutine that never waits by itself. It awaits an *effect*, such as "this socket has data", which
passes up to the driver that is running it. `blocking` waits for effects on the calling thread, and `aio` on the event
loop. So only `aio` imports asyncio, and a connection can be used from any thread or loop.
"""
