"""Looking at a data directory with the safetensors library, and nothing of ours."""

import json

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its dtypes)
import numpy as np
import safetensors

MIB = 1 << 20


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)


def saved(folder):
    """Each tensor's storage in the checkpoint, by name."""
    files = json.loads((folder / "manifest.json").read_text())["files"]
    arrays = {file["name"]: dict(safetensors.deserialize((folder / file["name"]).read_bytes())) for file in files}
    tensors = {}
    for file in files:
        with safetensors.safe_open(folder / file["name"], "np") as opened:
            records = json.loads(opened.metadata()["tensors"])
        for name in records.keys() - file["superseded"]:
            assert name not in tensors
            record = records[name]
            home, key = record["data"]
            flat = np.frombuffer(arrays[home][key]["data"], record["dtype"])
            tensors[name] = flat.reshape(record.get("storage_shape", record["shape"]))
    return tensors


def bits(arrays):
    """For comparing dicts of arrays exactly."""
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def data_files(folder):
    return {path.name: path.stat().st_size for path in folder.glob("tensorhold-*.safetensors")}


def fingerprint(folder):
    """Differs after any change to the directory."""
    return {
        path: (path.stat().st_mode, path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.iterdir())
    }


def footprint(folder):
    """The bytes in use in each data file and each file of the log."""
    return data_files(folder) | {path.name: len(path.read_bytes().rstrip(b"\0")) for path in folder.glob("*.log")}


def bytes_written(folder, action):
    before = footprint(folder)
    action()
    return sum(max(size - before.get(name, 0), 0) for name, size in footprint(folder).items())
