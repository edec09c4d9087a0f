"""What comes back after a stop."""

import ml_dtypes
import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.persistence.disk import MIB, bits, bytes_written_by_flush, data_files, noise, saved
from tests.servers import Server, eventually

DTYPES = [
    *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128", "S3"),
]
ODD_NAMES = ["../../escape", "/etc/x", "__metadata__", 'quo"te\\\n\x00', "naïve 🙂", "manifest.json", "n" * 1024]


@pytest.mark.parametrize("device", needs.DEVICES)
def test_a_clean_stop_keeps_every_tensor_and_all_about_it(folder, device):
    arrays = {f"dtype/{name}": noise(96).view(name).reshape(2, -1) for name in DTYPES}
    arrays |= {name: np.array([place]) for place, name in enumerate(ODD_NAMES)}
    arrays |= {"flags": noise(9) > 99, "text": np.array(["é", "abc"]), "scalar": np.array(2.5)}
    arrays |= {"empty": np.zeros((0, 3)), "large": noise(9 * MIB + 1)}
    image = np.arange(2 * 3 * 2 * 2, dtype=np.float32).reshape(2, 3, 2, 2)
    with th.embedded(data_dir=folder, device=needs.device(device)) as store:
        store.put_many(arrays)
        store.put("image", image, layout="NCHW", store_as="NC4HW4", metadata={"é": '"\n'}).diff.fill_(7)
        store.put("host", image, device="cpu")
        store.put("live", image, live=True)
        store.copy("large", "alias").reshape_((1, -1))
        infos, held = store.list(), store.info().devices[device].held
    assert bits(saved(folder)).items() >= bits(arrays).items()
    assert list(folder.parent.iterdir()) == [folder]

    with th.embedded(data_dir=folder, device=device) as store:
        assert store.list() == infos
        assert bits(store.get_many(list(arrays))) == bits(arrays)
        assert bits(store.get_many(["image", "host", "live"])) == bits(dict.fromkeys(["image", "host", "live"], image))
        assert np.array_equal(store["image"].diff.copy_to_host(), np.full_like(image, 7))
        assert store.info().devices[device].held == held  # the alias still shares its buffer
        files = data_files(folder)
        store.flush()
        assert data_files(folder) == files
        store["alias"].fill_(0)
        assert np.array_equal(store.get("large"), arrays["large"])
        assert bytes_written_by_flush(store, folder) < 10 * MIB


def test_the_committed_format_1_directory_is_restored(format_1):
    with th.embedded(data_dir=format_1, device="cpu") as store:
        assert list(store) == ["counter", "image", "labels", "model/half", "model/tied", "model/weight", "nothing"]
        weight, image = store["model/weight"], store["image"]
        assert (weight.dtype, weight.device, weight.version) == (np.float32, "cpu", 1798894279093459)
        assert weight.metadata == {"step": "12"}
        assert weight.copy_to_host().tolist() == [[1.5, -2, 3], [4, 5, 6.25]]
        assert weight.diff.copy_to_host().tolist() == [[0.5] * 3] * 2
        assert store.get("model/tied").tolist() == [1.5, -2, 3, 4, 5, 6.25]
        assert store.get("model/half").dtype == ml_dtypes.bfloat16
        assert store.get("model/half").tolist() == [1, -0.5]
        assert (image.layout, image.shape) == ("NCHW4c", (1, 3, 1, 2))
        assert image.view().ravel().tolist() == [1, 3, 5, 0, 2, 4, 6, 0]
        assert store.get("labels").tolist() == ["cat", "héron"]
        assert store.get("nothing").shape == (0, 4)
        assert store.view("counter").tolist() == [41]
        assert store.view("counter").flags.writeable
        assert store.info().devices["cpu"].held == 24 + 24 + 4 + 8 + 40 + 8


def test_changes_and_live_writes_are_saved_without_a_flush(folder, faults):
    with Server("--data-dir", folder, env={"SAVE_INTERVAL": "0.05"}) as server, server.connect() as store:
        counter = store.create("counter", (1,), "int64", live=True).view()
        eventually(lambda: _saved_now(folder) == {"counter": [0]})
        counter[0] = 5
        eventually(lambda: _saved_now(folder) == {"counter": [5]})


def _saved_now(folder):
    try:
        return {name: array.tolist() for name, array in saved(folder).items()}
    except FileNotFoundError:  # a save replaced a file meanwhile
        return None


def test_versions_rise_past_unsaved_commits_when_the_clock_is_set_back(folder, faults):
    with Server("--data-dir", folder, env={"VERSION_HEADROOM": "200"}) as server, server.connect() as store:
        kept = store.put("kept", [1]).version
        store.flush()
        last = max(store.put("unsaved", [n]).version for n in range(500))
        eventually(lambda: int((folder / "tensorhold-version").read_text()) > last)
        server.kill()
        server.env["CLOCK_BACK_DAYS"] = "400"
        with server.start().connect() as store:
            assert [(info.name, info.version) for info in store.list()] == [("kept", kept)]
            assert store.put("next", [2]).version > last
            with store.watch(since=last) as watch:
                assert next(watch).lost
