"""`+=`, `-=`, `*=` and `/=` as patches: on every device they give NumPy's bits, and refuse what it refuses."""

import numpy as np
import pytest

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, References
from tests import needs, oracle
from tests.devices.conftest import opened
from tests.devices.test_maps import awkward, spec_of
from tests.oracle import assert_same_values, sample, stored

OPERATORS = ["add", "subtract", "multiply", "divide"]


@pytest.fixture(scope="module", params=needs.DEVICES)
def operate(request):
    device = opened(needs.device(request.param))
    memory = Allocator(list(dict.fromkeys([device, opened("cpu")])))
    pool = memory.pool(device.name)

    def operate(operator, array, other, spec=None, other_spec=None):
        """The arrays are in the storage form of their specs."""
        with References(memory) as references:
            own_spec, buffer = moves.constant(references, pool, array)
            if isinstance(other, np.ndarray):
                given = moves.constant(references, memory.host, other)
                other = Operand(other_spec or given.spec, given.buffer)
            patch = patches.operate(references, spec or own_spec, pool, operator, other)
            device.map(patch.plan, patch.src, buffer)
            return moves.fetch(Operand(own_spec, buffer))

    return operate


@np.errstate(all="ignore")
def by_numpy(operator, array, other):
    result = array.copy()
    return getattr(np, operator)(result, other, out=result)


def check(operate, operator, array, other):
    try:
        expected = by_numpy(operator, array, other)
    except (TypeError, OverflowError, ValueError):
        with pytest.raises(InvalidArgumentError):
            operate(operator, array, other)
    else:
        assert_same_values(operate(operator, array, other), expected)


@pytest.mark.parametrize("dtype", oracle.NUMBERS, ids=str)
def test_an_array_of_any_type_gives_numpys_bits_or_is_refused_as_by_numpy(operate, dtype):
    array = np.resize(awkward(dtype), 2200)
    for given in oracle.NUMBERS:
        if (dtype.name[:6], given.name) == ("float8", "bfloat16"):
            continue  # ml_dtypes rounds this one pair twice, on the way through bfloat16
        other = np.random.default_rng(1).permutation(np.resize(awkward(given), 2200))
        for operator in OPERATORS:
            check(operate, operator, array, other)


@pytest.mark.parametrize("dtype", oracle.NUMBERS, ids=str)
def test_a_python_number_takes_the_tensors_type(operate, dtype):
    for number in (3, -2, 300, 2**24 + 1, 2**63, 1.1, -0.0, 1e-40, 1e300):
        for operator in OPERATORS:
            check(operate, operator, awkward(dtype), number)


@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (3, 1, 7), (2,), (1, 3, 5, 7)], ids=str)
def test_an_array_broadcasts_as_in_numpy(operate, shape):
    for operator in OPERATORS:
        check(operate, operator, sample((3, 5, 7)), sample(shape, seed=1))


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("layout", ["NCHW4c", "NHWC3w", "NHWC"])
def test_axes_match_by_letter_and_padding_stays_zero(operate, operator, layout):
    array, other = sample((2, 5, 3, 7)), sample((2, 5, 3, 7), seed=1)
    spec, held = spec_of(array, layout), stored(array, "NCHW", layout)
    for given in ("NCHW", "NCHW8c", layout):
        result = operate(operator, held, stored(other, "NCHW", given), spec, spec_of(other, given))
        assert_same_values(result, stored(by_numpy(operator, array, other), "NCHW", layout))
    for number in (0.0, np.inf):
        expected = stored(by_numpy(operator, array, number), "NCHW", layout)
        assert_same_values(operate(operator, held, number, spec), expected)


def test_a_refusal_says_what_would_work(operate):
    with pytest.raises(InvalidArgumentError, match="true division gives fractions: cast it to a float"):
        operate("divide", sample(3, "int32"), 2)
    with pytest.raises(InvalidArgumentError, match=r"with int64 values .* cast them to uint8"):
        operate("subtract", sample(3, "uint8"), np.arange(3))
    with pytest.raises(InvalidArgumentError, match="not cast or computed on"):
        operate("multiply", sample(3, "complex64"), 2, make_spec(np.dtype("complex64"), (3,)))
