"""A PTX module as C. A kernel becomes a function that runs one thread up to its next barrier."""

import re

import instructions
from scope import Scope, c_name
from syntax import Label, bits

_ALIGNED = "__attribute__((aligned(16)))"
_KERNEL = """
typedef struct {{ u64 {registers}; {local_arrays} }} Thread_{name};

INLINE int step_{name}(const Launch *launch, const Place *place, void *state, int barrier) {{
    Thread_{name} *restrict thread = state;
    switch (barrier) {{ {resumptions} }}
    {statements}
    return FINISHED;
}}

static void run_{name}(const Launch *launch) {{
    {runner}(launch, step_{name}, Thread_{name});
}}

const Kernel kernel_{name} = {{run_{name}, {shared_bytes}, {count}, (const unsigned[]){{{sizes}}}}};
"""


def translate(module):
    constants = [variable for variable in module.variables if variable.space != "shared"]
    parts = ['#include "support.h"', *map(_global, constants), *(_kernel(entry, module) for entry in module.entries)]
    return "\n".join(parts)


def _global(variable):
    """Only integers are taken as initial values. Anything else, such as a function's address, is left as zero."""
    values = (variable.values or "").strip("{} ")
    values = values if re.fullmatch(r"[-\d,\s]+", values) else "0"
    return f"static u{bits(variable.type)} {c_name(variable.name)}[{variable.count}] {_ALIGNED} = {{{values}}};"


def _kernel(entry, module):
    text = "\n".join(line.text for line in entry.body if not isinstance(line, Label))
    variables = [variable for variable in (*module.variables, *entry.variables) if variable.name in text]
    offsets, shared_bytes = _lay_out([variable for variable in variables if variable.space == "shared"])
    private = [variable for variable in variables if variable.space in ("local", "param")]
    addresses = {
        **{variable.name: f"(u64){c_name(variable.name)}" for variable in variables},
        **{variable.name: f"(u64)thread->{c_name(variable.name)}" for variable in private},
        **{variable.name: f"(u64)launch->arguments[{index}]" for index, variable in enumerate(entry.parameters)},
        **{name: f"{offset}ull" for name, offset in offsets.items()},
    }
    scope = Scope(addresses, entry.jump_tables)
    statements = [
        f"{c_name(line.name)}:;" if isinstance(line, Label) else instructions.translate(line, scope)
        for line in entry.body
    ]
    # Each call in a kernel declares its parameters anew, under the same names.
    private_bytes = {variable.name: variable.nbytes for variable in sorted(private, key=lambda each: each.nbytes)}
    return _KERNEL.format(
        name=entry.name,
        registers=", ".join(sorted(scope.registers)) or "none",
        local_arrays=" ".join(f"u8 {c_name(name)}[{nbytes}] {_ALIGNED};" for name, nbytes in private_bytes.items()),
        resumptions=" ".join(f"case {n}: goto after_barrier_{n};" for n in range(1, scope.barriers + 1)),
        statements="\n    ".join(statements),
        runner="RUN_WITH_BARRIERS" if scope.barriers else "RUN_WITHOUT_BARRIERS",
        shared_bytes=shared_bytes,
        count=len(entry.parameters),
        sizes=", ".join(str(parameter.nbytes) for parameter in entry.parameters),
    )


def _lay_out(shared):
    """Each variable's offset in shared memory, and the size of the static part, which the dynamic part follows."""
    offsets, end = {}, 0
    for variable in shared:
        if not variable.extern:
            offsets[variable.name] = _round_up(end, variable.alignment)
            end = offsets[variable.name] + variable.nbytes
    end = _round_up(end, 16)
    return {variable.name: offsets.get(variable.name, end) for variable in shared}, end


def _round_up(number, unit):
    return -(-number // unit) * unit
