"""The compiler's process: LLVM's IR comes in on stdin. Machine code, or why there is none, goes out on stdout.

LLVM ends its process when it meets something that it cannot do, so the server must not compile. This runs as a script
and imports nothing of ours, so that it starts in tens of milliseconds. It ends with the server, whose pipe closes.
"""

import marshal
import os
import sys
from contextlib import suppress

from llvmlite import binding


def _compile(source: str, processor: str, features: str) -> bytes:
    triple = binding.get_process_triple()
    machine = binding.Target.from_triple(triple).create_target_machine(processor, features, opt=1, jit=True)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The source is already vectorised and inlined. LLVM's usual passes take three times as long, and gain nothing.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _reply_to(request: tuple[str, str, str]) -> bytes | str:
    try:
        return _compile(*request)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if binding.get_process_triple().startswith("x86_64"):
        binding.set_option("", "-lower-interleaved-accesses=false")  # it turns streamed stores into plain ones
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever LLVM prints must not pass for a reply
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            marshal.dump(_reply_to(marshal.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    main()
