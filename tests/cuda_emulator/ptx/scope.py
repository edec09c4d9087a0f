"""What a kernel's operands are in C. Every register is a 64-bit member of the thread's struct, and holds raw bits."""

import re

from syntax import bits

_SPECIAL_REGISTERS = {
    f"%{register}.{axis}": f"{array}[{index}]"
    for register, array in {
        "tid": "place->thread",
        "ctaid": "place->block",
        "ntid": "launch->block",
        "nctaid": "launch->grid",
    }.items()
    for index, axis in enumerate("xyz")
}
_OTHER_SPECIAL_REGISTERS = re.compile(r"%(lane|warp|nwarp|sm|nsm|grid|clock|globaltimer|dynamic_smem|cluster)")
FLOATS = ("f16", "bf16", "f32", "f64")


class UnsupportedError(Exception):
    """PTX that the translator does not know. Running it faults, but a kernel may hold it on a path never taken."""


def c_name(name):
    return "v" + re.sub(r"\W", "_", name)


def c_integer(type_name):
    return f"{'s' if type_name[0] == 's' else 'u'}{bits(type_name)}"


def vector_parts(operand):
    return [part.strip() for part in operand.strip("{}").split(",")]


class Scope:
    def __init__(self, addresses, jump_tables):
        self.addresses = addresses  # a C expression for each variable
        self.jump_tables = jump_tables
        self.registers = set()
        self.barriers = 0

    def raw(self, operand):
        """Its bits. For a register, this can be assigned to."""
        if operand.startswith("!"):
            return f"(!{self.raw(operand[1:])})"
        if known := _SPECIAL_REGISTERS.get(operand) or self.addresses.get(operand):
            return known
        if re.match(r"0[fFdD][0-9A-Fa-f]{8}", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if _OTHER_SPECIAL_REGISTERS.match(operand) or not re.fullmatch(r"%?[\w$]+", operand):
            raise UnsupportedError
        self.registers.add(c_name(operand))
        return f"thread->{c_name(operand)}"

    def read(self, operand, type_name):
        if type_name in FLOATS:
            return f"as_{type_name}({self.raw(operand)})"
        if type_name == "pred":
            return f"({self.raw(operand)} != 0)"
        return f"(({c_integer(type_name)}){self.raw(operand)})"

    def write(self, register, type_name, value):
        if type_name in FLOATS:
            return f"{self.raw(register)} = {type_name}_bits({value});"
        if type_name == "pred":
            return f"{self.raw(register)} = ({value}) & 1;"
        return f"{self.raw(register)} = ({c_integer(type_name)})({value});"
