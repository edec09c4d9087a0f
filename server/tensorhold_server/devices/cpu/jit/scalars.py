"""64-bit integers and control flow in LLVM, with Python's syntax. An operation adds instructions to a function."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # of llvmlite

INT = ir.IntType(64)
WORD = 8  # bytes


class Int:
    """A number, an address, or the outcome of a comparison."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder, self._value = builder, value

    @property
    def value(self) -> Value:
        return self._value

    def constant(self, number: int) -> "Int":
        return Int(self.builder, INT(number))

    def _binary(self, name: str, other: "Int | int") -> "Int":
        return Int(self.builder, getattr(self.builder, name)(self.value, _value(other)))

    def _compare(self, relation: str, other: "Int | int") -> "Int":
        return Int(self.builder, self.builder.icmp_signed(relation, self.value, _value(other)))

    def __add__(self, other: "Int | int") -> "Int":
        return self._binary("add", other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._binary("sub", other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._binary("mul", other)

    def __floordiv__(self, other: "Int | int") -> "Int":
        """Neither may be negative."""
        return self._binary("udiv", other)

    def __and__(self, other: "Int | int") -> "Int":
        return self._binary("and_", other)

    def __lt__(self, other: "Int | int") -> "Int":
        return self._compare("<", other)

    def __le__(self, other: "Int | int") -> "Int":
        return self._compare("<=", other)

    def __gt__(self, other: "Int | int") -> "Int":
        return self._compare(">", other)

    def equals(self, other: "Int | int") -> "Int":
        return self._compare("==", other)

    def where(self, chosen: "Int | int", otherwise: "Int | int") -> "Int":
        return Int(self.builder, self.builder.select(self.value, _value(chosen), _value(otherwise)))

    def min(self, other: "Int | int") -> "Int":
        return (self < other).where(self, other)

    def max(self, other: "Int | int") -> "Int":
        return (self > other).where(self, other)

    def __getitem__(self, index: "Int | int") -> "Int":
        """An element of the array of integers at this address."""
        return Int(self.builder, self.builder.load((self + index * WORD).pointer(INT)))

    def words(self, count: int) -> list["Int"]:
        return [self[index] for index in range(count)]

    def pointer(self, kind: Any) -> Value:
        return self.builder.inttoptr(self.value, kind.as_pointer())


class Variable(Int):
    """Each use reads what it was last set to."""

    def __init__(self, initial: Int) -> None:
        super().__init__(initial.builder, on_stack(initial.builder, INT))
        self.set(initial)

    @property
    def value(self) -> Value:
        return self.builder.load(self._value)

    def set(self, new: Int | int) -> None:
        self.builder.store(_value(new), self._value)


def _value(operand: Int | int) -> Value:
    return INT(operand) if isinstance(operand, int) else operand.value


def on_stack(builder: Any, kind: Any) -> Value:
    with builder.goto_entry_block():
        return builder.alloca(kind)


def signature(arguments: int) -> Any:
    return ir.FunctionType(ir.VoidType(), [INT] * arguments)


@contextmanager
def function(module: Any, name: str, arguments: int) -> Iterator[list[Int]]:
    """Define a C function of so many integers, which returns nothing."""
    defined = ir.Function(module, signature(arguments), name)
    defined.attributes.add("nounwind")
    builder = ir.IRBuilder(defined.append_basic_block())
    builder.branch(body := defined.append_basic_block())
    builder.position_at_end(body)
    yield [Int(builder, argument) for argument in defined.args]
    builder.ret_void()


def if_(condition: Int) -> AbstractContextManager[object]:
    block: AbstractContextManager[object] = condition.builder.if_then(condition.value)
    return block


@contextmanager
def while_(variable: Variable, holds: Callable[[Variable], Int]) -> Iterator[None]:
    builder = variable.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(holds(variable).value, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def range_(start: Int | int, stop: Int, step: Int | int = 1) -> Iterator[Int]:
    """Python runs the body of a `for` over this once, which writes the body of a loop."""
    counter = Variable(stop.constant(start) if isinstance(start, int) else start)
    with while_(counter, lambda at: at < stop):
        yield Int(stop.builder, counter.value)
        counter.set(counter + step)
