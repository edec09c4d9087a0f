"""Reductions with many outputs, which the CPU gathers and reduces a piece at a time."""

import numpy as np
import pytest

from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.cpu import CpuDevice
from tensorhold_server.plan import regroup
from tensorhold_server.plan.reduce import plan_reduce
from tests import oracle
from tests.devices.conftest import Rig
from tests.devices.test_reductions import check, factors
from tests.oracle import OPS, assert_close, sample, stored


@pytest.fixture
def rig(monkeypatch):
    """Its pieces are small, so that a small tensor has several. NumPy runs them."""
    monkeypatch.setattr(regroup, "PIECE_BYTES", 16 << 10)
    monkeypatch.setattr(regroup, "_LEAST_COLUMNS", 64)
    device = CpuDevice()
    device.tuned_from, device.kernels.get_if_ready = 1, lambda key: None
    yield (rig := Rig(device))
    rig.release()
    regroup.pays_to_regroup.cache_clear()


@pytest.mark.parametrize(
    ("layout", "axes"), [("NCHW4c", (1,)), ("NCHW4c", (0,)), ("NCHW8c", (1, 2)), ("NCHW3w", (2,)), ("NCHW", (0, 2))]
)
def test_every_op_gives_numpys_values_across_pieces(rig, layout, axes):
    ties = np.round(sample((3, 11, 5, 101)) / 3)
    plan = plan_reduce(make_spec(ties.dtype, ties.shape, layout), "sum", axes)
    assert regroup.pays_to_regroup(plan)
    assert len(list(regroup.pieces(plan))) > 2
    for op in OPS:
        check(rig, factors(ties) if op == "prod" else ties, op, axes, layout)


def test_stats_ddof_and_the_parts_of_a_result_that_has_no_room_are_right(rig):
    array = sample((4, 7, 6, 90))
    spec, storage = make_spec(array.dtype, array.shape, "NCHW4c"), stored(array, "NCHW", "NCHW4c")
    for result, op in zip(rig.reduce(plan_reduce(spec, "stats", (0,)), storage), ("min", "max", "mean"), strict=False):
        assert_close(result, oracle.reduce(array, op, (0,)), scale=1)
    parts = [rig.reduce(part, storage)[0] for part in plan_reduce(spec, "var", (0,), True, 2).pieces(1700)]
    assert_close(np.concatenate(parts), oracle.reduce(array, "var", (0,), ddof=2).ravel())
