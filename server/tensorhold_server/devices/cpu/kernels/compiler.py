"""The compiler's process: recipes come in on stdin, machine code goes out on stdout.

numba holds the GIL while it works, which in the server would stall every client. This process ends
when its stdin closes, so never later than the server.
"""

import os
import pickle
import sys
from contextlib import suppress

from llvmlite import binding, ir

from tensorhold_server.devices.cpu.kernels import folds, loops, moves, stored
from tensorhold_server.devices.cpu.kernels.recipes import Move, Recipe
from tensorhold_server.devices.cpu.kernels.target import new_machine


def build(recipe: Recipe) -> bytes:
    """An object file with one function, which is the recipe's loop with its steps inlined."""
    steps = ir.Module()
    if isinstance(recipe, Move):
        moves.define(steps, recipe)
        text, entry = loops.lowered(loops.move_tiles)
    else:
        folds.define(steps, recipe)
        text, entry = loops.lowered(loops.fold_along if recipe.along else loops.fold_across)
    module = binding.parse_assembly(text)
    steps.triple, steps.data_layout = module.triple, module.data_layout
    module.link_in(binding.parse_assembly(str(steps)))
    for function in module.functions:
        if function.name == entry:
            function.name = stored.symbol(recipe)
        elif not function.is_declaration:
            function.linkage = "internal"
    module.verify()
    machine = new_machine()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def main() -> None:
    os.nice(int(sys.argv[1]))
    if binding.get_process_triple().startswith("x86_64"):
        binding.set_option("", "-lower-interleaved-accesses=false")  # it turns streamed stores into plain ones
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever numba prints must not pass for a reply
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            recipe = pickle.load(sys.stdin.buffer)
            code = build(recipe)
            stored.save(recipe, code)
            pickle.dump(code, replies)
            replies.flush()


if __name__ == "__main__":
    main()
