"""`put_tree` and `get_tree`."""

import collections
import math
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhold as th
from tests import needs
from tests.oracle import assert_same_bits

TEXT = st.text(st.characters(), max_size=3) | st.sampled_from(["", "0", "/", "a", "a/a", "a~2", ".tree", "tensor"])
ARRAYS = st.integers(0, 99).map(lambda number: np.full(number % 3, number, np.int16))
LEAVES = ARRAYS | TEXT | st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers()
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(-1, 1), inner),
    max_leaves=12,
)


def nested(depth):
    tree = np.ones(1)
    for _ in range(depth):
        tree = {"k" * 100: tree}
    return tree


@settings(max_examples=60)
@given(TREES)
def test_any_tree_comes_back_with_its_types_and_its_order(local_store, tree):
    local_store.put_tree("t/", tree)
    assert repr(local_store.get_tree("t/")) == repr(tree)


def test_keys_that_spell_the_same_name_stay_apart(local_store):
    keys = [0, "0", "0~2", "", "value", ".tree", "a/b", "\ud83d\ude00", "\U0001f600", "é" * 5000, "é" * 5001, True]
    tree = {key: np.array([number]) for number, key in enumerate(keys)} | {"a": {"b": np.array([-1])}}
    local_store.put_tree("t/", tree)
    assert repr(local_store.get_tree("t/")) == repr(tree)


def test_arrays_are_ordinary_tensors_that_replace_the_prefix(store):
    store.put("t/stale", 0)
    weight = np.arange(6, dtype=ml_dtypes.bfloat16).reshape(2, 3)
    tree = {"layers": [{"w": weight}, (weight, store.put("other", [4]))], "rate": np.float32(0.1), "loss": math.inf}
    version = store.put_tree("t/", tree)
    assert [info.name for info in store.list("t/")] == ["t/.tree", "t/layers/0/w", "t/layers/1/0", "t/layers/1/1"]
    store["t/layers/1/1"] += 1
    store.rename_many("t/", "u/")
    (copies, seen), views = store.get_tree("u/", with_version=True), store.get_tree("u/", view=True)
    assert seen == store.info().version > version
    for found, writable in ((copies, True), (views, False)):
        assert_same_bits(found["layers"][0]["w"], weight)
        assert found["layers"][1][0].flags.writeable == writable
        assert repr([found["layers"][1][1], found["rate"], found["loss"]]) == "[array([5]), np.float32(0.1), inf]"


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fnuz"])  # the server casts to one, and the client the other
def test_a_dtype_casts_only_the_floats(local_store, dtype):
    count = local_store.put("count", 100_001)
    local_store.put_tree("t/", {"w": np.ones(2), "ids": np.array([70_001]), "count": count}, dtype=dtype)
    tree = local_store.get_tree("t/")
    assert (tree["w"].dtype.name, tree["ids"].tolist(), tree["count"].tolist()) == (dtype, [70_001], 100_001)


def test_a_dtype_leaves_an_optimizers_step_able_to_count(local_store):
    local_store.put_tree("t/", {"step": np.array(301, "f4"), "moment": np.ones(1)}, dtype="bfloat16")
    tree = local_store.get_tree("t/")
    assert (tree["step"].dtype.name, tree["step"].item(), tree["moment"].dtype.name) == ("float32", 301, "bfloat16")


def test_a_reader_waits_for_a_newer_one(local_store):
    version = local_store.put_tree("t/", [1])
    with pytest.raises(th.DeadlineError):
        local_store.get_tree("t/", newer_than=version, timeout=0)
    threading.Timer(0.02, local_store.put_tree, ("t/", [2])).start()
    assert local_store.get_tree("t/", newer_than=version, timeout=20) == [2]


def test_it_may_nest_to_the_limit(local_store):
    local_store.put_tree("t/", nested(64))
    assert repr(local_store.get_tree("t/")) == repr(nested(64))


def test_what_is_not_a_tree_is_refused_by_its_path_and_changes_nothing(local_store):
    version, loop = local_store.put_tree("t/", [1]), []
    loop += [loop, loop]
    for tree, message in [
        ({"a": [0, {1}]}, "cannot put the tree 't/': 'a/1' is a set"),
        ({"a": {1.5: 0}}, "'a' has a key that is a float"),
        ({"a": b"bytes"}, "'a' is a bytes"),
        ({"a": np.array([None])}, "cannot put 'a': dtype 'object'"),
        (nested(65), "over 64 levels"),
        (loop, "contains itself"),
    ]:
        with pytest.raises(th.InvalidArgumentError, match=message):
            local_store.put_tree("t/", tree)
    with pytest.raises(th.InvalidArgumentError, match="must end in '/'"):
        local_store.put_tree("t", [1])
    with pytest.raises(th.InvalidArgumentError, match="takes no replace="):
        local_store.put_tree("t/", [1], replace=False)
    assert local_store.info().version == version


@pytest.mark.slow
def test_a_tree_of_shared_branches_cannot_take_for_ever(local_store):
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(th.InvalidArgumentError, match="at most 1000000 values"):
        local_store.put_tree("t/", tree)


def test_a_prefix_that_holds_no_whole_tree_says_what_is_wrong(local_store):
    with pytest.raises(th.NotFoundError, match="cannot get the tree 't/': no tensor"):
        local_store.get_tree("t/")
    local_store.put_tree("t/", {"w": np.ones(1), "b": np.ones(1)})
    with pytest.raises(th.NotFoundError, match="Give all of it, as in 't/'"):
        local_store.get_tree("t")
    del local_store["t/w"]
    with pytest.raises(th.NotFoundError, match="'w' has been deleted"):
        local_store.get_tree("t/")
    for damaged in (b"\xff", b"{}", b'{"class":"os.system"}', b'{"dict":[[[],1]]}', b"[" * 100_000):
        local_store.put("t/.tree", damaged)
        with pytest.raises(th.FailedPreconditionError, match="not as put_tree wrote it"):
            local_store.get_tree("t/")
    del local_store["t/.tree"]
    with pytest.raises(th.NotFoundError, match="Use get_many"):
        local_store.get_tree("t/")


@pytest.mark.parametrize("value", [{"x": 1}, collections.UserDict(x=1), [{"x": 1}], [np.ones(1), np.ones(2)], None])
def test_put_many_points_to_put_tree_for_a_nested_value(local_store, value):
    for key in ("state", 0):
        with pytest.raises(th.InvalidArgumentError, match=f"cannot put '{key}': .{{,250}} use put_tree"):
            local_store.put_many({key: value})


@pytest.mark.gpu
def test_it_comes_back_as_cupy_arrays(server_on):
    cupy = needs.module("cupy")
    with th.connect(server_on("cuda:0")) as store:
        store.put_tree("t/", {"w": [cupy.arange(3)], "name": "x"}, owned=True)
        for view in (True, False):
            tree = store.get_tree("t/", "cupy", view=view)
            assert (type(tree["w"][0]), tree["w"][0].get().tolist(), tree["name"]) == (cupy.ndarray, [0, 1, 2], "x")
