"""Reads the PTX that NVRTC writes."""

import re
from typing import NamedTuple

_NOISE = re.compile(r"//[^\n]*|^\s*\.(?:loc|file)\s[^\n]*", re.MULTILINE)
_VARIABLE = re.compile(
    r"(?P<extern>\.extern\s+)?(?:\.(?:visible|weak)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>\w+)\s+(?:\.ptr\s+(?:\.global\s+)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$%]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*(?P<values>[^;]*))?"
)
_INSTRUCTION = re.compile(r"(?:@(?P<guard>!?[%\w]+)\s+)?(?P<name>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL)
_LABEL_OR_BRACE = re.compile(r"\s*(?:[{}]|(?P<label>[$\w]+):(?!:))")
_TYPE = re.compile(r"pred|[busf](8|16|32|64)|bf16")


def bits(type_name):
    return 1 if type_name == "pred" else int(re.sub(r"\D", "", type_name))


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    count: int
    alignment: int
    extern: bool
    values: str | None

    @property
    def nbytes(self):
        return bits(self.type) // 8 * self.count


class Instruction(NamedTuple):
    """Such as `@%p1 cvt.rn.f32.s32 %f1, %r2`."""

    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]  # without the types
    types: list[str]
    operands: list[str]


class Label(NamedTuple):
    name: str


class Entry(NamedTuple):
    """A kernel."""

    name: str
    parameters: list[Variable]
    variables: list[Variable]
    jump_tables: dict[str, list[str]]
    body: list[Instruction | Label]


class Module(NamedTuple):
    variables: list[Variable]
    entries: list[Entry]


def parse(ptx):
    ptx = _NOISE.sub("", ptx)
    unindented = (_VARIABLE.match(line) for line in ptx.splitlines())
    entries = [
        _entry(header["name"], header["parameters"], _block(ptx[header.end() :]))
        for header in re.finditer(r"\.entry\s+(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)[^{]*\{", ptx)
    ]
    return Module([_variable(match) for match in unindented if match], entries)


def _block(text):
    """Up to the brace that closes an open one."""
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    raise ValueError("a kernel's body never ends")


def _entry(name, parameters, text):
    entry = Entry(name, list(map(_variable, _VARIABLE.finditer(parameters))), [], {}, [])
    for statement in text.split(";"):
        while prefix := _LABEL_OR_BRACE.match(statement):
            entry.body.extend([Label(prefix["label"])] if prefix["label"] else [])
            statement = statement[prefix.end() :]
        statement = statement.strip()
        if statement.startswith(".branchtargets"):
            entry.jump_tables[entry.body.pop().name] = statement.replace(",", " ").split()[1:]
        elif variable := _VARIABLE.match(statement):
            entry.variables.append(_variable(variable))
        elif statement and not statement.startswith("."):  # registers need no declaration here
            entry.body.append(_instruction(statement))
    return entry


def _variable(match):
    name, space, type_name, count, alignment = match.group("name", "space", "type", "count", "alignment")
    alignment = int(alignment or bits(type_name) // 8)
    return Variable(name, space, type_name, int(count or 1), alignment, bool(match["extern"]), match["values"])


def _instruction(text):
    match = _INSTRUCTION.match(text)
    opcode, *suffixes = match["name"].split(".")
    types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
    operands = [operand.strip() for operand in re.findall(r"\s*(\{[^}]*\}|[^,]+)", match["operands"])]
    modifiers = [suffix for suffix in suffixes if suffix not in types]
    return Instruction(" ".join(text.split()), match["guard"], opcode, modifiers, types, operands)
