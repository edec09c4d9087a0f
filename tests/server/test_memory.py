import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.servers import eventually, python


@pytest.mark.slow
def test_a_full_device_refuses_says_why_and_can_still_be_read_and_updated(device, transport):
    with th.embedded(device=device, memory="8MiB", transport=transport) as store:
        tensor = store.put("full", np.ones(1 << 20))
        for call in (
            lambda: store.create("t", 1),
            lambda: store.put("full", np.zeros(1 << 20)),
            lambda: tensor.diff.fill_(1),
        ):
            with pytest.raises(MemoryError, match=f"cannot .* on {device}, and 0 B of 8.0 MiB is free"):
                call()
        with pytest.raises(th.OutOfMemoryError, match=r"4\.0 PiB"):
            store.create("t", 1 << 50)
        tensor.add_(1)[0] = 0
        assert (tensor.max(), tensor[:2].tolist(), store.get("full", dtype="int8").sum()) == (2, [0, 2], (2 << 20) - 2)
        store.delete("full")
        again = store.create("again", 2 << 20, "int32")
        again[:2] = np.array([5, 6], np.int64)  # whose range must be found first
        assert (again.nbytes, again.sum()) == (8 << 20, 11)


def test_a_deleted_value_counts_until_its_view_goes():
    with th.embedded(device="cpu", memory="12MiB") as store:
        view = store.put("t", np.ones(1 << 20)).view()
        with pytest.raises(th.OutOfMemoryError):
            store["t"].fill_(2)
        store.delete("t")
        with pytest.raises(th.OutOfMemoryError, match=r"8\.0 MiB is pinned"):
            store.put("t", np.ones(1 << 20))
        del view
        assert store.put("t", np.ones(1 << 20)).sum() == 1 << 20


@pytest.mark.slow
def test_small_tensors_are_packed_and_freed_memory_is_reused_and_then_returned():
    with th.embedded(device="cpu") as store:

        def reserved():
            return store.info().devices["cpu"].reserved

        store.put_many({f"s/{i}": np.full(10, i) for i in range(10_000)})
        assert reserved() == 16 << 20
        for _ in range(6):
            store.put("s/large", np.ones(4 << 20))
        assert reserved() == (16 + 2 * 32) << 20
        store.delete_many("s/")
        eventually(lambda: reserved() == 0)


TRANSFER = """
    import psutil

    def peak(pid):
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    with th.embedded(device="cpu", transport="grpc") as store:
        (server,) = psutil.Process().children()
        store.put("t", np.ones(8 << 20)).copy_to_host()
        array = np.arange(3 << 27)
        before = peak(os.getpid()), peak(server.pid)
        store.put("t", array)
        array[...] = 0
        store.get("t", out=array)
        extra = peak(os.getpid()) - before[0], peak(server.pid) - before[1] - array.nbytes
        last = len(array) - 1
        print(max(extra) <= 64 << 20 or extra, array[-1] == last, array.sum() == last * (last + 1) // 2)
"""


@pytest.mark.slow
def test_three_gib_pass_through_grpcs_default_limits_in_bounded_memory():
    if needs.module("psutil").virtual_memory().available < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    with python(TRANSFER) as client:
        assert client.stdout.read() == "True True True\n"


@pytest.mark.slow
def test_more_than_two_to_the_32_elements_work():
    if needs.module("psutil").virtual_memory().available < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    with th.embedded(device="cpu") as store:
        tensor = store.create("t", (65_537, 65_537), "uint8")
        tensor[-1, -2] = 7
        assert (tensor.argmax(), tensor.sum(), tensor[[-1], -3:].tolist()) == (65_537**2 - 2, 7, [[0, 7, 0]])
