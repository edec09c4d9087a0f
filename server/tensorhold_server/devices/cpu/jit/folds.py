"""The steps of a reduction. Every lane keeps a state of its own, and they combine at the end of a chunk.

`cpu/lanes.py` does the same arithmetic in NumPy, in the same order.
"""

from typing import TypeAlias

import numpy as np
from llvmlite import ir

from tensorhold._common.tensor.dtypes import FLOAT64, INT64, DType, is_float
from tensorhold_server.devices.cpu.jit.access import ElementPlace, Pattern, held_as, prefetch, read, write
from tensorhold_server.devices.cpu.jit.casts import decode
from tensorhold_server.devices.cpu.jit.kernel_keys import FoldKey
from tensorhold_server.devices.cpu.jit.scalars import INT, Int, Value, Variable, on_stack, while_
from tensorhold_server.devices.cpu.jit.vectors import Vector

Lanes: TypeAlias = dict[str, Vector]
"""Some of: total, product, least, most, position; the sum and the squares of the distances from
an origin, which is 0 if absent; finite and nans, which count."""

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)


class States:
    """The `Lanes` that a kernel is working on, in registers. They are begun, folded into, and finished."""

    def __init__(self, fold: FoldKey, address: Int) -> None:
        self._fold, self._builder = fold, address.builder
        self._like = _empty(fold, self._elements(address, first_only=True))  # LLVM drops this read
        self._type = ir.LiteralStructType([vector.value.type for vector in self._like.values()])
        self._current = on_stack(self._builder, self._type)

    def room(self, slots: int) -> Value:
        """Where so many can be set aside."""
        return on_stack(self._builder, ir.ArrayType(self._type, slots))

    def set_aside(self, room: Value, slot: Int) -> None:
        self._save(self._load(), self._builder.gep(room, [INT(0), slot.value]))

    def resume(self, room: Value, slot: Int) -> None:
        self._save(self._load(self._builder.gep(room, [INT(0), slot.value])))

    def begin(self, address: Int, stride: Int, count: Int) -> None:
        self._save(_empty(self._fold, self._elements(address, first_only=True)))
        if "finite" in self._like:  # distances need a finite origin
            position = Variable(count.constant(1))
            with while_(position, lambda at: (at < count) & (~self._load()["origin"].isfinite()).any()):
                origin = self._load()["origin"]
                candidate = self._elements(address + position * stride, first_only=True).astype(FLOAT64)
                self._save({"origin": origin.isfinite().where(origin, candidate)})
                position.set(position + 1)

    def fold(self, address: Int, position: Int, ahead: Int, done: Int | None = None) -> None:
        """Positions before `done` are passed over."""
        fold = self._fold
        prefetch(self._pattern(address), fold.dtype, ahead.value)
        old, x = self._load(), self._elements(address)
        positions = x.splat(position).astype(_INT32) + x.full([lane // fold.slots for lane in range(len(x))], _INT32)
        new = _combine(old, _single(fold, old, x, positions), ordered=True)
        if done is not None:
            seen = positions < x.splat(done).astype(_INT32)
            new = {field: seen.where(old[field], new[field]) for field in old}
        self._save(new)

    def finish(self, address: Int, field_bytes: Int, start: Int, count: Int) -> None:
        fold, lanes = self._fold, self._load()
        size = fold.depth * fold.slots
        while size > fold.slots:
            size //= 2
            low, high = ({f: v.take(range(at, at + size)) for f, v in lanes.items()} for at in (0, size))
            lanes = _combine(low, high, ordered=False)
        fields = _state(fold, lanes, start, count)
        if fold.result is not None:
            last = fields[-1]
            if fold.divides:
                last = last.astype(FLOAT64) / (last.splat(count).astype(FLOAT64) - fold.ddof)
            fields = [(last.call("sqrt") if fold.takes_root else last).astype(held_as(fold.result))]
        places = [[ElementPlace(0, lane) for lane in range(fold.width)]]
        for number, field in enumerate(fields):
            write(Pattern(self._builder, [(address + field_bytes * number).value], places), [field])

    def _pattern(self, address: Int, *, first_only: bool = False) -> Pattern:
        """Spare slots repeat the last state's elements."""
        fold = self._fold
        across = [min(slot, fold.width - 1) * fold.width_stride for slot in range(fold.slots)]
        stride = 0 if first_only else fold.depth_stride
        places = [ElementPlace(0, position * stride + offset) for position in range(fold.depth) for offset in across]
        return Pattern(self._builder, [address.value], [places])

    def _elements(self, address: Int, *, first_only: bool = False) -> Vector:
        (held,) = read(self._pattern(address, first_only=first_only), self._fold.dtype)
        return decode(held, self._fold.dtype)

    def _pointer(self, field: str, place: Value) -> Value:
        return self._builder.gep(place or self._current, [INT(0), ir.IntType(32)(list(self._like).index(field))])

    def _load(self, place: Value = None) -> Lanes:
        return {field: like.like(self._builder.load(self._pointer(field, place))) for field, like in self._like.items()}

    def _save(self, lanes: Lanes, place: Value = None) -> None:
        for field, vector in lanes.items():
            self._builder.store(vector.value, self._pointer(field, place))


def _summed_as(fold: FoldKey) -> DType:
    """32 bits hold a chunk's sum of 16-bit integers, or of the squares of 8-bit ones."""
    linear = fold.kind in ("sum", "asum")
    if is_float(fold.dtype) or fold.dtype.itemsize > (2 if linear else 1):
        return fold.wide if linear else FLOAT64
    return _UINT32 if fold.kind != "sum" or fold.dtype.kind != "i" else _INT32


def _empty(fold: FoldKey, first: Vector) -> Lanes:
    zero = first.full(0, _summed_as(fold))
    match fold.kind:
        case "sum" | "asum" | "sumsq":
            return {"total": zero}
        case "prod":
            return {"product": first.full(1, fold.wide)}
        case "min" | "max" | "argmin" | "argmax":
            extreme = {"least" if fold.kind.endswith("min") else "most": first}
            return extreme | ({"position": first.full(0, _INT32)} if fold.kind.startswith("arg") else {})
    lanes = {"sum": zero, "squares": zero}
    if zero.dtype == FLOAT64:  # exact sums cannot cancel
        lanes["origin"] = first.astype(FLOAT64)
    if fold.kind == "stats" and is_float(fold.dtype):
        none = first.full(0, _INT32)
        return lanes | {
            "least": first.full(np.inf),
            "most": first.full(-np.inf),
            "finite": none,
            "nans": none,
        }
    return lanes | ({"least": first, "most": first} if fold.kind == "stats" else {})


def _single(fold: FoldKey, lanes: Lanes, x: Vector, positions: Vector) -> Lanes:
    """The state of one element in each lane. LLVM drops the fields that this kind has no use for."""
    term = x.astype(_summed_as(fold))
    if fold.kind == "asum" and x.dtype.kind != "u":
        term = abs(term if term.dtype == FLOAT64 else term.view(_INT32)).view(term.dtype)
    distance = term - lanes.get("origin", 0)
    single = {"least": x, "most": x, "position": positions, "product": x.astype(fold.wide)}
    if "finite" in lanes:
        finite = x.isfinite()
        distance = (~finite).where(0, distance)
        single["least"], single["most"] = (~finite).where(np.inf, x), (~finite).where(-np.inf, x)
        single["finite"], single["nans"] = finite.astype(_INT32), x.isnan().astype(_INT32)
    total = term * term if fold.kind == "sumsq" else term
    return single | {"total": total, "sum": distance, "squares": distance * distance}


def _combine(old: Lanes, new: Lanes, *, ordered: bool) -> Lanes:
    """With `ordered`, the elements of `new` are known to come after those of `old`."""
    lanes = dict(old)
    for field, a in old.items():
        if field == "product":
            lanes[field] = a * new[field]
        elif field in ("least", "most"):
            b, relation = new[field], "<" if field == "least" else ">"
            if "position" in old:
                wins = _beats(b, relation, a)
                if not ordered:
                    wins |= ~_beats(a, relation, b) & (new["position"] < old["position"])
                lanes[field], lanes["position"] = (
                    wins.where(b, a),
                    wins.where(new["position"], old["position"]),
                )
            else:
                extreme = b.compare(relation, a).where(b, a)
                lanes[field] = extreme if "finite" in old else b.isnan().where(b, extreme)
        elif field not in ("origin", "position"):
            lanes[field] = a + new[field]
    return lanes


def _beats(a: Vector, relation: str, b: Vector) -> Vector:
    """A NaN beats every number."""
    return a.compare(relation, b, or_nan=True) & ~b.isnan()


def _state(fold: FoldKey, lanes: Lanes, start: Int, count: Int) -> list[Vector]:
    """The fields that `states.State` lists."""
    values = [lanes[f].astype(fold.wide) for f in ("total", "product", "least", "most") if f in lanes]
    if "position" in lanes:
        return [*values, lanes["position"].astype(INT64) + values[0].splat(start)]
    if "squares" not in lanes:
        return values
    total, squares = lanes["sum"], lanes["squares"].astype(FLOAT64)
    counts = lanes["finite"].astype(INT64) if "finite" in lanes else total.splat(count)
    number = counts.astype(_INT32).astype(FLOAT64)
    if "origin" in lanes:
        mean = lanes["origin"] + total / number
        m2 = (squares - total * (total / number)).clip(0, np.inf)
        m2 = (squares.compare("==", np.inf) & total.isfinite()).where(np.inf, m2)
    else:
        total = total.view(_INT32).astype(FLOAT64)
        mean, m2 = total / number, (squares * number - total * total) / number
    moments = [counts, (counts < 1).where(0, mean), (counts < 1).where(0, m2)]
    if fold.kind == "moments":
        return moments
    return [*moments, *values, lanes.get("nans", counts.full(0)).astype(INT64)]
