"""From a kernel key to LLVM's IR."""

from llvmlite import ir

from tensorhold_server.devices.cpu.jit import loops, stored
from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey, MoveKey
from tensorhold_server.devices.cpu.jit.scalars import INT, WORD, Int, Variable, function, if_, range_, signature, while_


def source(key: KernelKey) -> str:
    """A module with the kernel key's loop, and a function that shares out calls of such loops."""
    module = ir.Module()
    work, share_out = stored.symbols(key)
    with function(module, work, 3) as arguments:
        if isinstance(key, MoveKey):
            loops.move_tiles(key, *arguments)
        else:
            (loops.fold_along if key.along else loops.fold_across)(key, *arguments)
    with function(module, share_out, 5) as arguments:
        _take_shares(*arguments)
    return str(module)


def _take_shares(calls: Int, count: Int, shares: Int, taken: Int, gives_way: Int) -> None:
    """Each thread runs this, until the counter at `taken` has reached `shares`. A share is a fraction of every call.

    A call is its loop's address, its number of work items, the size of that loop's arguments, and then those.
    """
    builder = calls.builder
    sched_yield = ir.Function(builder.module, signature(0), "sched_yield")

    def take() -> Int:
        return Int(builder, builder.atomic_rmw("add", taken.pointer(INT), INT(1), "monotonic"))

    share, whole = Variable(take()), shares * shares
    with while_(share, lambda share: share < shares):
        call, left = Variable(calls), shares - share
        start, stop = whole - left * left, whole - (left - 1) * (left - 1)  # they shrink, so that threads end together
        for _ in range_(0, count):
            loop, items, size = call.words(3)
            arguments = items * start // whole, items * stop // whole, call + 3 * WORD
            builder.call(loop.pointer(signature(3)), [argument.value for argument in arguments])
            call.set(call + 3 * WORD + size)
        with if_(gives_way > 0):  # or each thread that a small call wakes would wait for the scheduler's next tick
            builder.call(sched_yield, [])
        share.set(take())
