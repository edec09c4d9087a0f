"""From a kernel key to machine code, with numba and LLVM. Only the compiler's process imports this."""

from llvmlite import binding, ir

from tensorhold_server.devices.cpu.jit import folds, loops, moves, stored
from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey, MoveKey
from tensorhold_server.devices.cpu.jit.target import new_machine

if binding.get_process_triple().startswith("x86_64"):
    binding.set_option("", "-lower-interleaved-accesses=false")  # it turns streamed stores into plain ones


def build(key: KernelKey) -> bytes:
    """An object file with one function, which is the kernel key's loop with its steps inlined."""
    steps = ir.Module()
    if isinstance(key, MoveKey):
        moves.define(steps, key)
        text, entry = loops.lowered(loops.move_tiles)
    else:
        folds.define(steps, key)
        text, entry = loops.lowered(loops.fold_along if key.along else loops.fold_across)
    module = binding.parse_assembly(text)
    steps.triple, steps.data_layout = module.triple, module.data_layout
    module.link_in(binding.parse_assembly(str(steps)))
    for function in module.functions:
        if function.name == entry:
            function.name = stored.symbol(key)
        elif not function.is_declaration:
            function.linkage = "internal"
    module.verify()
    machine = new_machine()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
