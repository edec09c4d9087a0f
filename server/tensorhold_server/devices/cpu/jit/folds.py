"""The steps of a reduction. Every lane keeps a state of its own, and they combine at the end of a chunk.

`cpu/lanes.py` does the same arithmetic in NumPy, in the same order.
"""

from typing import Any, TypeAlias

import numpy as np

from tensorhold._common.tensor.dtypes import FLOAT64, INT64, DType, is_float
from tensorhold_server.devices.cpu.jit.access import ElementPlace, Pattern, held_as, prefetch, read, write
from tensorhold_server.devices.cpu.jit.casts import decode
from tensorhold_server.devices.cpu.jit.kernel_keys import VECTOR_BYTES, FoldKey
from tensorhold_server.devices.cpu.jit.vectors import INT, Value, Vector, step

Lanes: TypeAlias = dict[str, Vector]
"""Some of: total, product, least, most, position; the sum and the squares of the distances from
an origin, which is 0 if absent; finite and nans, which count."""

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)


def define(module: Any, fold: FoldKey) -> None:
    with step(module, "begin", 2) as (builder, states, slot, address):
        empty = _empty(fold, _elements(fold, builder, address, first_only=True))
        _save(builder, states, slot, empty)

    with step(module, "seek", 2) as (builder, states, slot, address):
        if "finite" in empty:  # distances need a finite origin
            lanes = _load(builder, states, slot, empty)
            candidate = _elements(fold, builder, address, first_only=True).astype(FLOAT64)
            lanes["origin"] = lanes["origin"].isfinite().where(lanes["origin"], candidate)
            _save(builder, states, slot, lanes)
            builder.ret(builder.zext(lanes["origin"].isfinite().all(), INT))

    for name, arguments in (("fold", 4), ("fold_rest", 5)):
        with step(module, name, arguments) as (builder, states, slot, address, position, ahead, *done):
            prefetch(_pattern(fold, builder, address), fold.dtype, ahead)
            old, x = _load(builder, states, slot, empty), _elements(fold, builder, address)
            depths = x.full([lane // fold.slots for lane in range(len(x))], _INT32)
            positions = x.splat(position).astype(_INT32) + depths
            new = _combine(old, _single(fold, old, x, positions), ordered=True)
            if done:
                seen = positions < x.splat(*done).astype(_INT32)
                new = {field: seen.where(old[field], new[field]) for field in old}
            _save(builder, states, slot, new)

    with step(module, "finish", 5) as (builder, states, slot, address, field_bytes, start, count):
        lanes, size = _load(builder, states, slot, empty), fold.depth * fold.slots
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
        for field in fields:
            write(Pattern(builder, [address], [[ElementPlace(0, lane) for lane in range(fold.width)]]), [field])
            address = builder.add(address, field_bytes)


def _pattern(fold: FoldKey, builder: Any, address: Value, *, first_only: bool = False) -> Pattern:
    """Spare slots repeat the last state's elements."""
    across = [min(slot, fold.width - 1) * fold.width_stride for slot in range(fold.slots)]
    stride = 0 if first_only else fold.depth_stride
    places = [ElementPlace(0, position * stride + offset) for position in range(fold.depth) for offset in across]
    return Pattern(builder, [address], [places])


def _elements(fold: FoldKey, builder: Any, address: Value, *, first_only: bool = False) -> Vector:
    (held,) = read(_pattern(fold, builder, address, first_only=first_only), fold.dtype)
    return decode(held, fold.dtype)


def _pointers(builder: Any, states: Value, slot: Value, like: Lanes) -> dict[str, Value]:
    sizes = [-(-len(v) * v.dtype.itemsize // VECTOR_BYTES) * VECTOR_BYTES // 8 for v in like.values()]
    base = builder.gep(states, [builder.mul(slot, INT(sum(sizes)))])
    return {
        field: builder.bitcast(builder.gep(base, [INT(sum(sizes[:i]))]), vector.value.type.as_pointer())
        for i, (field, vector) in enumerate(like.items())
    }


def _load(builder: Any, states: Value, slot: Value, like: Lanes) -> Lanes:
    return {
        field: Vector(builder, builder.load(pointer, align=VECTOR_BYTES), like[field].dtype)
        for field, pointer in _pointers(builder, states, slot, like).items()
    }


def _save(builder: Any, states: Value, slot: Value, lanes: Lanes) -> None:
    for field, pointer in _pointers(builder, states, slot, lanes).items():
        builder.store(lanes[field].value, pointer, align=VECTOR_BYTES)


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


def _state(fold: FoldKey, lanes: Lanes, start: Value, count: Value) -> list[Vector]:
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
