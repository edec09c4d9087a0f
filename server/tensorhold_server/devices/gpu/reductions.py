"""From a reduce plan to launches. Each step is read, its states merge in a fixed order, and the last launch finishes.

No state goes to the host, where merging them would take longer than reading the tensor did.
"""

import math
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor.spec import dense_steps
from tensorhold_server.devices.gpu.program import CODES, THREADS, TYPE_CODES, KernelTemplate, Launch, Loop, Result
from tensorhold_server.devices.gpu.reduce_passes import STATE_SETTINGS, STATE_SIZES, reader_of
from tensorhold_server.plan.reduce import ReducePlan, Step, single_pass, state_types

MERGE_STATES = KernelTemplate(
    "merge_states",
    ("states",),
    (*STATE_SETTINGS, "resumes"),
    (*STATE_SIZES, "items", "threads", "src_pitch", "tag_step"),
)
SOURCE, SCRATCH, RESULTS = range(3)  # the buffers that stages name; each further result has the next number

_MOST_STATES = 1 << 20  # of one chunk, in scratch memory
_MOST_OUTPUTS = 1 << 28  # of a pass that finishes them itself
_FAN_IN = 16
_RESULTS: dict[str, tuple[Result, ...]] = {
    "mean": ("quotient",),
    "var": ("variance",),
    "std": ("deviation",),
    "argmin": ("place",),
    "argmax": ("place",),
    "stats": ("finite_min", "finite_max", "finite_mean", "finite_deviation", "nan_count", "infinity_count"),
}


class ReduceStage(NamedTuple):
    launch: Launch
    src: int
    dst: int


class Round(NamedTuple):
    """The launches that give some of the outputs."""

    stages: list[ReduceStage]
    scratch_bytes: int


class _Target(NamedTuple):
    """Where a launch leaves its states, or what it makes of them."""

    buffer: int
    start: int  # in elements
    pitch: int = 0  # between the fields of a state
    result: Result = "partial"


def reduce_rounds(plan: ReducePlan) -> Iterator[Round]:
    # Only a pass with few outputs is cut into chunks, so one that needs no other merging needs little scratch.
    for part in plan.parts(_MOST_OUTPUTS if _needs_one_launch(plan) else _MOST_STATES):
        yield _round(plan, part.start, part.outputs, tuple(part.steps))


@lru_cache(maxsize=1024)
def _needs_one_launch(plan: ReducePlan) -> bool:
    reduce_pass = single_pass(plan)
    return reduce_pass is not None and len(plan.results) == 1 and reader_of(reduce_pass).chunks == 1


@lru_cache(maxsize=256)
def _round(plan: ReducePlan, start: int, outputs: int, steps: tuple[Step, ...]) -> Round:
    builder, names = _Builder(plan), _RESULTS.get(plan.op, ("outcome",))
    results = [_Target(RESULTS + n, start, result=name) for n, name in enumerate(names)]
    if len(steps) == len(results) == 1:
        builder.step(steps[0], results[0])
    else:
        totals = builder.states(outputs)
        for step in steps:
            builder.step(step, totals)
        for result in results:
            builder.merge(totals, [Loop(outputs, 1, 1)], outputs, result, items=outputs if steps else 0)
    return Round(builder.stages, 8 * builder.most_words)


class _Builder:
    def __init__(self, plan: ReducePlan) -> None:
        self._plan, self._fields = plan, len(state_types(plan.kind, plan.wide))
        self.stages: list[ReduceStage] = []
        self._words = self.most_words = 0  # of scratch memory

    def states(self, count: int) -> _Target:
        start, self._words = self._words, self._words + self._fields * count
        self.most_words = max(self.most_words, self._words)
        return _Target(SCRATCH, start, count)

    def step(self, step: Step, target: _Target) -> None:
        shape, reader, words_before = step.reduce_pass.shape, reader_of(step.reduce_pass), self._words
        cells, target = math.prod(shape), target._replace(start=target.start + step.out.offset)
        if reader.chunks == 1 and step.gives_whole_outputs(self._plan.reduced):
            self._add(reader.launch, SOURCE, target)
            return
        states = self.states(reader.chunks * cells)
        self._add(reader.launch, SOURCE, states)
        loops = list(map(Loop, shape, dense_steps(shape), step.out.strides, step.tag.strides))
        folded, kept = [loop for loop in loops if not loop.dst], [loop for loop in loops if loop.dst]
        chunks = [Loop(reader.chunks, cells)]
        if folded and reader.chunks > 1:  # chunks first, since neighbouring threads then read neighbouring states
            before, states = states, self.states(cells)
            self._fold(before, chunks, [Loop(cells, 1, 1)], states)
        positions = {"tag": step.tag.offset, "tag_step": step.tag_stride}
        self._fold(states, folded or chunks, kept, target, resumes=not step.first, **positions)
        self._words = words_before

    def merge(self, src: _Target, loops: list[Loop], threads: int, dst: _Target, **options: int) -> None:
        values = {"items": math.prod(loop.extent for loop in loops), "tag": 0, "tag_step": 1, "resumes": 0, **options}
        blocks = ceil_div(threads, THREADS)
        launch = partial(MERGE_STATES.launch, blocks, loops, src=src.start, src_pitch=src.pitch, threads=threads)
        self._add(partial(launch, **values), SCRATCH, dst)

    def _fold(
        self, src: _Target, folded: list[Loop], kept: list[Loop], dst: _Target, resumes: int = 0, **positions: int
    ) -> None:
        """Merge along `folded`, a few states to each thread at a time."""
        rows, outputs = (math.prod(loop.extent for loop in loops) for loops in (folded, kept))
        while rows > _FAN_IN:
            rows, loops = ceil_div(rows, _FAN_IN), folded + kept
            dense = dense_steps([loop.extent for loop in loops])
            loops = [loop._replace(dst=step) for loop, step in zip(loops, dense, strict=True)]
            before, src = src, self.states(rows * outputs)
            self.merge(before, loops, rows * outputs, src, **positions)
            kept = [Loop(old.extent, new.dst, old.dst) for old, new in zip(kept, loops[len(folded) :], strict=True)]
            folded, positions = [Loop(rows, outputs)], {}
        self.merge(src, folded + kept, outputs, dst, resumes=resumes, **positions)

    def _add(self, launch: Callable[..., Launch], src: int, dst: _Target) -> None:
        plan = self._plan
        (divisor,) = struct.unpack("q", struct.pack("d", plan.divisor))
        made = launch(
            kind=CODES[plan.kind],
            wide_type=TYPE_CODES[plan.wide],
            fields=self._fields,
            result=CODES[dst.result],
            result_type=TYPE_CODES[plan.results[max(dst.buffer - RESULTS, 0)].dtype],
            dst=dst.start,
            dst_pitch=dst.pitch,
            reduced=plan.reduced,
            divisor=divisor,
        )
        self.stages.append(ReduceStage(made, src, dst.buffer))
