"""One PTX instruction as C statements. The functions that these call are in support.h."""

from scope import FLOATS, UnsupportedError, c_integer, c_name, vector_parts
from syntax import bits

# Each of these changes a result in a way that is not emulated.
_UNSUPPORTED_MODIFIERS = {"rz", "rm", "rp", "sat", "satfinite", "relu", "NaN", "cc", "xorsign", "f16x2", "bf16x2"}

# In these templates {a}, {b} and so on are the source operands, {n} is the type's width, and {f} ends libm's names.
_FLOAT_ARITHMETIC = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "fma": "fma{f}({a}, {b}, {c})",
    "mad": "fma{f}({a}, {b}, {c})",
    "min": "fmin{f}({a}, {b})",
    "max": "fmax{f}({a}, {b})",
    "copysign": "copysign{f}({b}, {a})",
    "neg": "-{a}",
    "abs": "fabs{f}({a})",
    "sqrt": "sqrt{f}({a})",
    "rsqrt": "1 / sqrt{f}({a})",
    "rcp": "1 / {a}",
    "ex2": "exp2f({a})",
    "lg2": "log2f({a})",
}
_INTEGER_ARITHMETIC = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "div": "{b} ? {a} / {b} : -1",
    "rem": "{b} ? {a} % {b} : -1",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "clz": "{a} ? __builtin_clzll({a}) - (64 - {n}) : {n}",
    "popc": "__builtin_popcountll({a})",
    "bfi": "insert_bits({a}, {b}, {c}, {d}, {n})",
}
_ATOMIC_UPDATES = {"exch": "{b}", "cas": "{a} == {b} ? {c} : {a}", "inc": "{a} >= {b} ? 0 : {a} + 1"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_CLASSES = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}


def translate(instruction, scope):
    try:
        code = _Translation(instruction, scope).code()
    except UnsupportedError:
        code = f'launch->fault(ILLEGAL_INSTRUCTION, "this PTX is not emulated: {instruction.text}");'
    return f"if ({scope.raw(instruction.guard)}) {{ {code} }}" if instruction.guard else code


class _Translation:
    """A method `op_<opcode>` translates that instruction. Those without one are plain arithmetic."""

    def __init__(self, instruction, scope):
        self.scope = scope
        _, _, self.opcode, self.modifiers, self.types, self.operands = instruction
        self.type = self.types[-1] if self.types else None

    def code(self):
        if _UNSUPPORTED_MODIFIERS.intersection(self.modifiers):
            raise UnsupportedError
        if method := getattr(self, f"op_{self.opcode}", None):
            return method()
        return self.arithmetic()

    def source(self, position, type_name=None):
        value = self.scope.read(self.operands[position], type_name or self.type)
        return f"flushed({value})" if self.flushes(type_name or self.type) else value

    def result(self, value, type_name=None):
        value = f"flushed({value})" if self.flushes(type_name or self.type) else value
        return self.scope.write(self.operands[0], type_name or self.type, value)

    def flushes(self, type_name):
        """CuPy compiles its own kernels to flush subnormals to zero."""
        return type_name == "f32" and "ftz" in self.modifiers

    def formula(self, opcode, sources, more_templates=()):
        templates = (_FLOAT_ARITHMETIC if self.type in FLOATS else _INTEGER_ARITHMETIC) | dict(more_templates)
        if opcode not in templates or not self.type:
            raise UnsupportedError
        names = dict(zip("abcd", sources, strict=False))
        return templates[opcode].format(**names, n=bits(self.type), f="" if self.type == "f64" else "f")

    # Control

    def op_ret(self):
        return "return FINISHED;"

    op_exit = op_ret

    def op_trap(self):
        return 'launch->fault(LAUNCH_FAILED, "a kernel trapped");'

    def op_bra(self):
        return f"goto {c_name(self.operands[0])};"

    def op_brx(self):
        labels = self.scope.jump_tables[self.operands[1]]
        cases = " ".join(f"case {index}: goto {c_name(label)};" for index, label in enumerate(labels))
        return f"switch ({self.source(0, 'u32')}) {{ {cases} }}"

    def op_bar(self):
        """The thread returns here, and is resumed when the rest of its block has arrived."""
        if "sync" not in self.modifiers or "warp" in self.modifiers or len(self.operands) > 1:
            raise UnsupportedError
        self.scope.barriers += 1
        return f"return {self.scope.barriers}; after_barrier_{self.scope.barriers}:;"

    op_barrier = op_bar

    def op_fence(self):
        return "__sync_synchronize();"

    op_membar = op_fence

    # Memory

    def pointer(self, operand, count=1):
        """A declaration of `at`, which points to `count` elements."""
        base, _, offset = operand.strip("[] ").partition("+")
        nbytes = count * bits(self.type) // 8
        address = f"aligned(launch, {self.scope.raw(base)} + ({offset or 0}ll), {nbytes})"
        if "shared" in self.modifiers:
            address = f"in_shared(launch, place, {address}, {nbytes})"
        return f"{'volatile ' * ('volatile' in self.modifiers)}{c_integer(self.type)} *at = (void *){address};"

    def op_ld(self):
        registers = vector_parts(self.operands[0])
        loads = (f"{self.scope.raw(register)} = at[{index}];" for index, register in enumerate(registers))
        return f"{{ {self.pointer(self.operands[1], len(registers))} {' '.join(loads)} }}"

    op_ldu = op_ld

    def op_st(self):
        registers = vector_parts(self.operands[1])
        stores = (f"at[{index}] = {self.scope.raw(register)};" for index, register in enumerate(registers))
        return f"{{ {self.pointer(self.operands[0], len(registers))} {' '.join(stores)} }}"

    def op_atom(self):
        """One thread runs at a time, so a plain update is atomic."""
        target, address, *values = self.operands
        sources = [self.scope.read(operand, self.type) for operand in ("%before", *values)]
        update = self.scope.write("%after", self.type, self.formula(self.modifiers[-1], sources, _ATOMIC_UPDATES))
        before, after, target = map(self.scope.raw, ("%before", "%after", target))
        return f"{{ {self.pointer(address)} {before} = *at; {update} *at = {after}; {target} = {before}; }}"

    def op_red(self):
        self.operands = ["%unused", *self.operands]
        return self.op_atom()

    def op_cvta(self):
        """Only an address in shared memory differs from its generic form."""
        if "shared" not in self.modifiers:
            return self.result(self.source(1))
        return self.result(f"{self.source(1)} {'-' if 'to' in self.modifiers else '+'} (u64)place->shared")

    # Moves and conversions

    def op_mov(self):
        if not self.type:
            raise UnsupportedError
        whole = "pred" if self.type == "pred" else f"b{bits(self.type)}"
        targets, sources = map(vector_parts, self.operands)
        width = bits(self.type) // max(len(targets), len(sources))
        part = f"b{width}"
        if len(targets) > 1:
            writes = (self.scope.write(target, part, f"whole >> {i * width}") for i, target in enumerate(targets))
            return f"{{ u64 whole = {self.source(1, whole)}; {' '.join(writes)} }}"
        if len(sources) > 1:
            shifted = (f"(u64){self.scope.read(source, part)} << {i * width}" for i, source in enumerate(sources))
            return self.result(" | ".join(shifted), whole)
        return self.result(self.source(1, whole), whole)

    def op_selp(self):
        whole = f"b{bits(self.type)}"
        return self.result(f"{self.source(3, 'pred')} ? {self.source(1, whole)} : {self.source(2, whole)}", whole)

    def op_cvt(self):
        if len(self.types) != 2 or len(self.operands) != 2:
            raise UnsupportedError
        target, value = self.types[0], self.source(1)
        for rounding in _ROUNDINGS.keys() & self.modifiers:
            value = f"{_ROUNDINGS[rounding]}({value})"
        if self.type in FLOATS and target not in FLOATS:
            width = bits(target)
            for_nan = 2 ** (width - 1) if self.type == "f64" or width == 64 else 0
            value = f"saturate_{'signed' if target[0] == 's' else 'unsigned'}({value}, {width}, {for_nan}ull)"
        if (target, self.type) == ("f32", "f64"):  # the one conversion that keeps a NaN's payload
            return self.result(f"exact_f32_bits({value})", "b32")
        return self.result(value, target)

    # Comparisons

    def comparison(self):
        if len(self.operands) != 3:
            raise UnsupportedError
        a, b, test = self.source(1), self.source(2), self.modifiers[0]
        unordered = f"({a} != {a} || {b} != {b})" if self.type in FLOATS else "0"
        if test in ("nan", "num"):
            return unordered if test == "nan" else f"!{unordered}"
        holds = f"{a} {_COMPARISONS[test[:2]]} {b}"
        return f"({unordered} || {holds})" if test.endswith("u") else f"(!{unordered} && {holds})"

    def op_setp(self):
        return self.result(self.comparison(), "pred")

    def op_set(self):
        target = self.types[0]
        return self.result(f"{self.comparison()} ? {1 if target in FLOATS else -1} : 0", target)

    def op_testp(self):
        if self.modifiers[0] not in _CLASSES:
            raise UnsupportedError
        return self.result(f"!!{_CLASSES[self.modifiers[0]]}({self.source(1)})", "pred")

    # Arithmetic

    def arithmetic(self):
        return self.result(self.formula(self.opcode, map(self.source, range(1, len(self.operands)))))

    def op_mul(self):
        if self.type in FLOATS:
            return self.arithmetic()
        a, b, width = self.source(1), self.source(2), bits(self.type)
        target = f"{self.type[0]}{2 * width}" if "wide" in self.modifiers else self.type
        value = f"(u64)(({self.type[0]}128){a} * {b} >> {width})" if "hi" in self.modifiers else f"(u64){a} * (u64){b}"
        return self.result(f"{value} + {self.source(3, target)}" if self.opcode == "mad" else value, target)

    op_mad = op_mul

    def op_shl(self):
        by = self.source(2, "u32")
        return self.result(f"{by} >= {bits(self.type)} ? 0 : (u64){self.source(1)} << {by}")

    def op_shr(self):
        value, by, width = self.source(1), self.source(2, "u32"), bits(self.type)
        beyond = f"{value} >> {width - 1}" if self.type[0] == "s" else "0"
        return self.result(f"{by} >= {width} ? {beyond} : {value} >> {by}")

    def op_shf(self):
        pair, by = f"((u64){self.source(2)} << 32 | {self.source(1)})", self.source(3)
        by = f"({by} & 31)" if "wrap" in self.modifiers else f"({by} > 32 ? 32 : {by})"
        return self.result(f"{pair} << {by} >> 32" if "l" in self.modifiers else f"{pair} >> {by}")

    def op_prmt(self):
        if self.modifiers:
            raise UnsupportedError
        return self.result(f"permute_bytes({self.source(1)}, {self.source(2)}, {self.source(3)})")

    def op_bfe(self):
        start, length, signed = self.source(2, "u32"), self.source(3, "u32"), int(self.type[0] == "s")
        return self.result(f"extract_bits({self.source(1)}, {start}, {length}, {bits(self.type)}, {signed})")
