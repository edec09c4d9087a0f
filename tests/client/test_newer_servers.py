"""A client keeps working with a server that says more than it knows of."""

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.protocol import messages
from tensorhold.v1.tensor_pb2 import TensorSpec
from tests.deployment.peers import PatchedServer

NEWER = """
    import json
    from tensorhold._common.protocol import discovery, messages
    from tensorhold.v1.tensor_pb2 import TensorSpec

    def spec_message(spec, known=messages.spec_message):
        message = TensorSpec.FromString(known(spec).SerializeToString() + b"\\xf8\\x06\\x01")  # field 111
        if spec.dtype == "int8":
            message.dtype = 999
        return message

    messages.spec_message = spec_message
    discovery.DiscoveryFile._asdict = lambda card: {**dict(zip(card._fields, card)), "more": 1}
"""


@pytest.fixture(scope="module")
def newer():
    with PatchedServer(NEWER) as server:
        yield server


def test_fields_that_it_does_not_know_are_passed_over(newer, transport):
    with newer.connect(transport) as store:
        tensor = store.put("t", np.arange(6).reshape(2, 3), layout="HW")
        assert b"\xf8\x06\x01" in tensor._cached.info.spec.SerializeToString()
        assert (tensor.shape, tensor.layout, tensor.sum()) == ((2, 3), "HW", 15)
        assert store.get("t").tolist() == store.view("t").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_dtype_that_it_does_not_know_is_listed_but_not_read(newer, transport):
    with newer.connect(transport) as store:
        store.put_many({"new": np.zeros(3, "int8"), "old": np.zeros(2)}, prefix="m/")
        assert [(info.name, info.shape) for info in store.list("m/")] == [("m/new", (3,)), ("m/old", (2,))]
        with pytest.raises(th.InvalidArgumentError, match=r"dtype 999 .* upgrade"):
            store.get("m/new")


def test_a_long_unknown_field_is_not_kept_in_the_cache():
    known = TensorSpec(dtype="D_TYPE_FLOAT32", shape=[7, 11]).SerializeToString()
    lookups = messages._cached_spec.cache_info()
    assert messages.parse_spec(TensorSpec.FromString(known + b"\xfa\x06\x80\x10" + bytes(2048))).shape == (7, 11)
    assert messages._cached_spec.cache_info() == lookups
