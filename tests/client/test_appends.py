"""Tables that grow along their first axis."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.oracle import assert_same_bits, noise, sample, stored
from tests.servers import eventually

MIB = 1 << 20


def usage(store, device="cpu"):
    return store.info().devices[device]


def test_rows_come_several_at_a_time_or_one_and_the_rest_of_the_value_stays(store):
    values = sample((7, 3))
    tensor = store.put("t", values[:0], layout="NC", metadata={"k": "v"})
    assert tensor.append_(values[:4]).append_(values[4]).append_([]).append_(values[5:].tolist()) is tensor
    assert (tensor.shape, tensor.layout, tensor.metadata) == ((7, 3), "NC", {"k": "v"})
    assert_same_bits(store.get("t"), values)


def test_a_table_grows_through_every_size_and_earlier_views_stay_as_they_were(store, device, settled):
    values = noise((3_000_000, 3), "uint8")
    tensor, views = store.put("t", values[:1]), []
    for end in (2, 50, 90, 20_000, 23_000, 23_001, 400_000, 700_001, 1_500_000, 1_500_003, len(values)):
        if len(tensor) % 3 == 0:  # so that it also moves while nothing views it
            views.append(tensor.view())
        tensor.append_(values[len(tensor) : end])
    for view in (*views, tensor.copy_to_host()):
        assert_same_bits(view, values[: len(view)])
    assert usage(store, device).held == values.nbytes
    del view, views
    settled(store)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "complex128", "U3"])
@pytest.mark.parametrize("layout", ["NCHW", "NCHW4c"])
def test_any_dtype_grows_with_its_padding_zero_over_memory_that_was_used(server_on, device, dtype, layout):
    with th.connect(server_on(device)) as store:
        store.put("old", np.full(1 << 16, 255, np.uint8))
        store.delete("old")
        values = sample((9, 3, 1, 5), dtype)
        tensor = store.put("t", values[:1], layout="NCHW", store_as=layout)
        for part in (values[1:2], values[2:]):
            tensor.append_(part)
        assert_same_bits(tensor.view(), stored(values, "NCHW", layout))


def test_a_tensor_as_the_rows_is_matched_by_letter_and_may_be_the_table_itself(store):
    values = sample((4, 3, 2, 5))
    tensor = store.put("t", values[:1], layout="NCHW", store_as="NCHW4c")
    tensor.append_(store.put("two", values[1:3], layout="NCHW", store_as="NHWC", device="cpu"))
    tensor.append_(store.put("one", values[3], layout="CHW", store_as="HWC4c", live=True))
    assert_same_bits(tensor.append_(tensor).copy_to_host(), np.concatenate([values, values]))


@pytest.mark.parametrize("rows", [2, 40_000])
def test_names_that_share_memory_grow_apart_and_a_diff_gets_zeros(store, rows):
    values = sample((rows + 3, 8))
    first = store.put("first", values[: rows - 1]).append_(values[rows - 1])
    first.diff.fill_(2)
    second = store.copy("first", "second")
    first.append_(values[-1:])
    second.append_(values[-3:])
    assert_same_bits(first.copy_to_host(), np.delete(values, [-3, -2], 0))
    assert_same_bits(second.copy_to_host(), values)
    assert second.diff[:, 7].tolist() == [2] * rows + [0] * 3


def test_rows_that_were_cut_off_or_overwritten_do_not_come_back(local_store):
    tensor = local_store.put("t", np.ones(1 << 18)).append_([2, 2])
    view = tensor.view()
    tensor.append_([3]).resize_((1 << 18,)).append_([4]).resize_(((1 << 18) + 3,)).add_(1)
    assert (view[-3:].tolist(), tensor[-4:].tolist()) == ([1, 2, 2], [2, 5, 1, 1])


def test_concurrent_appenders_lose_nothing_and_readers_see_whole_appends(host_store):
    host_store.create("t", (0, 128), "int64")

    def append(writer):
        tensor, places = host_store["t"], {}
        for number in range(writer * 100, writer * 100 + 40):
            places[len(tensor.append_(np.full((2, 128), number)))] = number
            seen = tensor.copy_to_host() if number % 8 == 0 else np.zeros((0, 1))
            assert (seen[::2] == seen[1::2, :1]).all()
            tensor = host_store["t"]
        return places

    with ThreadPoolExecutor(3) as pool:
        places = {end: number for each in pool.map(append, range(3)) for end, number in each.items()}
    assert host_store["t"][1::2, -1].tolist() == [places[end] for end in range(2, 241, 2)]


def test_views_of_every_version_share_one_table_and_keep_only_their_own_rows_once_it_goes(local_store, settled):
    settled(local_store)
    row = np.ones((1, 1 << 18), np.uint8)
    tensor, views = local_store.create("t", (15, row.size), "uint8").append_(row), []
    for _ in range(60):
        views.append(tensor.view())
        tensor.append_(row)
    eventually(lambda: usage(local_store).used == tensor.nbytes)
    del views[1:]
    local_store.delete("t")
    eventually(lambda: usage(local_store).used == views[0].nbytes)
    assert views[0].sum() == row.size


@pytest.mark.slow
def test_a_table_grows_to_the_whole_quota_and_its_spare_room_refuses_nobody(device):
    rows = noise((4, MIB // 4), "uint8")
    with th.embedded(device=device, memory="96MiB") as store:
        tensor = store.put("t", np.resize(rows, (4 * 20, MIB // 4)))
        for _ in range(40):
            tensor.append_(rows)
        store.create("rest", 36 * MIB, "uint8")
        with pytest.raises(th.OutOfMemoryError, match=f"cannot append to 't': it needs 1.0 MiB on {device}, and 0 B"):
            tensor.append_(rows)
        store.delete("rest")
        for _ in range(36):
            tensor.append_(rows)
        assert usage(store, device).held == 96 * MIB
        assert (store.get("t").reshape(-1, *rows.shape) == rows).all()


def test_an_append_with_no_room_for_the_diff_leaves_the_data_as_it_was():
    with th.embedded(device="cpu", memory="5MiB") as store:
        tensor = store.put("t", np.ones(MIB // 4))
        version = tensor.diff.fill_(2).version
        with pytest.raises(th.OutOfMemoryError):
            tensor.append_(np.ones(MIB // 10))
        assert (tensor.refresh().version, tensor.sum(), usage(store).held) == (version, MIB // 4, 4 * MIB)
        assert tensor.append_(np.ones(MIB // 16)).sum() == MIB // 4 + MIB // 16


def test_a_viewed_table_with_no_room_to_be_copied_grows_once_the_view_has_gone():
    with th.embedded(device="cpu", memory="5MiB") as store:
        tensor = store.put("t", np.ones(3 * MIB // 8))
        view = tensor.view()
        with pytest.raises(th.OutOfMemoryError, match="outgrown the place where a view keeps it"):
            tensor.append_(np.ones(MIB // 8))
        del view
        assert tensor.append_(np.ones(MIB // 8)).sum() == MIB // 2


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda s: s["t"].append_(np.ones((2, 4), "u1")), ValueError, r"append to 't': .*\(n, 3\) or one of \(3,\)"),
        (lambda s: s["t"].append_(None), ValueError, "cannot append to 't'"),
        (lambda s: s["t"].append_([[1], [1, 2]]), ValueError, "cannot append to 't'"),
        (lambda s: s["t"].append_(1), ValueError, r"not \(\)"),
        (lambda s: s["t"].append_(np.ones((2, 1), "u1")), ValueError, r"not \(2, 1\)"),
        (lambda s: s["t"].append_(np.ones(3)), ValueError, "would lose their fractions"),
        (lambda s: s["t"].append_(np.array([1, 2, 300])), ValueError, "300 overflows uint8"),
        (lambda s: s["t"].append_([1, 2, 3], if_version=1), th.VersionConflictError, "version 1 was required"),
        (lambda s: s["t"].diff.append_([1, 2, 3]), ValueError, "append to the tensor"),
        (lambda s: s.put("u", 1).append_(2), ValueError, "it is a scalar"),
        (lambda s: s.put("u", [1], live=True).append_(2), th.FailedPreconditionError, "it is live"),
        (lambda s: s["t"].reorder("NC4n").append_([1, 2, 3]), ValueError, "Reorder it to NC first"),
    ],
)
def test_a_bad_append_names_its_cause_and_changes_nothing(local_store, call, error, cause):
    tensor = local_store.put("t", values := sample((2, 3), "uint8"), layout="NC")
    with pytest.raises(error, match=cause):
        call(local_store)
    assert_same_bits(local_store.get("t", if_version=tensor.version), values)
