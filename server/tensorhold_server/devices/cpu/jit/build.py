"""From a recipe to machine code, with numba and LLVM. Only the compiler's process imports this."""

from llvmlite import binding, ir

from tensorhold_server.devices.cpu.jit import folds, loops, moves, stored
from tensorhold_server.devices.cpu.jit.recipes import Move, Recipe
from tensorhold_server.devices.cpu.jit.target import new_machine

if binding.get_process_triple().startswith("x86_64"):
    binding.set_option("", "-lower-interleaved-accesses=false")  # it turns streamed stores into plain ones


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
