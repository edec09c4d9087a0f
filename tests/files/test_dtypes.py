"""Every element type that safetensors has, against its own library and torch."""

import json
import re

import numpy as np
import pytest
import safetensors

import tensorhold as th
from tests import needs

FLOAT8 = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
PACKED = {"F4": "float4_e2m1fn_x2", "F6_E2M3": "float6_e2m3fn_x4", "F6_E3M2": "float6_e3m2fn_x4"}
CODES = np.arange(256, dtype=np.uint8)


def write(path, arrays):
    """`arrays` gives the type's code, the shape and the bytes of each. The library itself cannot write F6."""
    header, data = {}, b""
    for key, (code, shape, raw) in arrays.items():
        header[key] = {"dtype": code, "shape": shape, "data_offsets": [len(data), len(data := data + raw)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def parsed(path):
    return dict(safetensors.deserialize(path.read_bytes()))


@pytest.fixture
def every_type(tmp_path):
    """A file with a (3, 4) array of each type that the library lists when it meets one that it does not know."""
    with pytest.raises(safetensors.SafetensorError) as caught:
        parsed(write(tmp_path / "unknown.safetensors", {"x": ("?", [], b"")}))
    rng, arrays = np.random.default_rng(5), {}
    for code in re.findall(r"`(\w+)`", str(caught.value)):
        bits = 8 if code == "BOOL" else int(re.search(r"\d+", code)[0])
        arrays[code] = code, [3, 4], b"\0\1\1" * 4 if code == "BOOL" else rng.bytes(12 * bits // 8)
    assert arrays.keys() > {"F32", "F8_E8M0", *PACKED}
    return write(tmp_path / "every.safetensors", arrays)


def test_a_file_of_every_type_is_loaded_viewed_and_saved_unchanged(store, every_type, tmp_path):
    store.load(every_type)
    for code, array in parsed(every_type).items():
        assert store.view(code).tobytes() == store.get(code).tobytes() == array["data"]
    assert [store[code].shape for code in PACKED] == [(3, 2), (3, 1), (3, 1)]
    assert [store[code].dtype.names[0] for code in PACKED] == list(PACKED.values())
    store.save(saved := tmp_path / "saved.safetensors")
    assert parsed(saved) == parsed(every_type)


def test_every_array_of_a_saved_file_is_aligned(local_store, every_type):
    local_store.load(every_type)
    local_store.save(every_type)
    raw = every_type.read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    assert [
        code for code in header.keys() - PACKED if header[code]["data_offsets"][0] % local_store[code].dtype.itemsize
    ] == []


def test_every_type_survives_a_restart(every_type, tmp_path):
    with th.embedded(data_dir=tmp_path / "data") as store:
        store.load(every_type, prefix="file/")
        for code in PACKED:
            store.put(f"scalar/{code}", store.get(f"file/{code}")[0, 0, ...])
            store.put(f"blocked/{code}", store.get(f"file/{code}"), layout="CN", store_as="NC4c")
        infos, arrays = store.list(), store.get_many(list(store))
    with th.embedded(data_dir=tmp_path / "data") as store:
        assert store.list() == infos
        assert [name for name, array in arrays.items() if store.get(name).tobytes() != array.tobytes()] == []


@pytest.mark.parametrize("name", [*FLOAT8, PACKED["F4"]])
def test_torch_gets_back_what_it_put_as_a_view_by_dlpack_and_in_a_file(host_store, tmp_path, name):
    torch = needs.module("torch")
    from safetensors.torch import load_file

    bits = torch.from_numpy(CODES).reshape(8, 32)
    tensor = host_store.put("x", bits.view(dtype := getattr(torch, name)).T)
    host_store.save(path := tmp_path / "x.safetensors")
    for found in (tensor.view("torch"), torch.from_dlpack(tensor), load_file(path)["x"]):
        assert found.dtype == dtype
        assert torch.equal(found.view(torch.uint8), bits.T)


@pytest.mark.gpu
def test_cupy_views_every_type_and_puts_it_back(server_on, transport, every_type):
    with th.connect(server_on("cuda:0"), transport=transport) as store:
        store.load(every_type, prefix="file/", owned=True)
        for code, view in store.view_many("file/", "cupy").items():
            expected = store.get(f"file/{code}")
            assert (view.dtype, view.shape) == (expected.dtype, expected.shape)
            assert store.put("again", view[::2], owned=True).copy_to_host().tobytes() == expected[::2].tobytes(), code


def test_packed_elements_move_whole(store, every_type):
    store.load(every_type)
    for code in PACKED:
        expected = np.tile(store.get(code), (2, 5))
        tensor = store.put("x", expected, layout="NC")
        assert tensor.reorder("CN4c").copy_to_host().tobytes() == expected.T.tobytes()
        assert tensor[[4, 1], ::-2].tobytes() == expected[[4, 1], ::-2].tobytes()
        tensor[1:3, 2] = expected[1:3, 2] = expected[:2, 0].copy()
        assert tensor.copy_to_host().tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", FLOAT8)
def test_every_float8_code_is_cast_as_torch_reads_it(server_on, device, name):
    torch = needs.module("torch")
    codes = torch.from_numpy(CODES).view(getattr(torch, name))
    values = codes.double().numpy()
    with th.connect(server_on(device)) as store, np.errstate(all="ignore"):
        tensor = store.put("codes", codes, owned=True)
        for dtype in ("float64", "float32", "float16", "bool"):
            np.testing.assert_array_equal(tensor.copy_to_host(dtype=dtype), values.astype(dtype), strict=True)
        assert np.array_equal(tensor.copy_to_host(dtype="int16"), np.nan_to_num(values).round().clip(-32768, 32767))
        scaled = tensor.reorder(dtype="float32", scale=0.5).copy_to_host()
        np.testing.assert_array_equal(scaled, (values / 2).astype(np.float32))


@pytest.mark.parametrize("name", FLOAT8)
def test_numbers_are_written_into_a_float8_that_no_device_produces(store, name):
    tensor = store.put("x", [0.25, 1.0, 4.0], dtype=name)
    tensor[1:] = [8, 0.5]
    assert (tensor.dtype.name, tensor.copy_to_host().tolist()) == (name, [0.25, 8, 0.5])


def test_what_cannot_be_computed_is_refused_and_changes_nothing(store, every_type):
    store.load(every_type)
    before = store.list()
    for code, name in {"F8_E4M3FNUZ": FLOAT8[0], "F8_E8M0": FLOAT8[2], **PACKED}.items():
        for refused in (
            lambda t: t.sum(),
            lambda t: t.scale_(2),
            lambda t: t.add_(t),
            lambda t: t.reorder(scale=2),
            lambda t: t.copy_from_host(np.ones(t.shape, np.complex64)),
            lambda t: store["F32"].copy_to_host(dtype=t.dtype),
        ):
            with pytest.raises(th.InvalidArgumentError, match=name):
                refused(store[code])
    for code, name in PACKED.items():
        for refused in (
            lambda t: t.copy_to_host(dtype="float32"),
            lambda t: t.copy_from_host(np.ones(t.shape, np.uint8)),
            lambda t: store.put("new", np.ones(4, np.uint8), dtype=t.dtype),
            lambda t: store.put("new", t.copy_to_host(), dtype="complex64"),
        ):
            with pytest.raises(th.InvalidArgumentError, match=name):
                refused(store[code])
    assert store.list() == before


def test_torch_says_that_it_has_no_six_bit_floats(local_store, every_type):
    needs.module("torch")
    local_store.load(every_type)
    with pytest.raises(th.InvalidArgumentError, match="torch has no type for float6_e2m3fn_x4"):
        local_store.view("F6_E2M3", "torch")


def test_packed_rows_must_fill_whole_bytes(refused, tmp_path):
    refused(write(tmp_path / "x.safetensors", {"x": ("F4", [2, 3], b"abc")}), "multiple of 2")
