"""Fuzz targets for the log. Each reads its choices from its input, so that a fuzzer can steer them."""

import functools
import io
import itertools
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import tensorhold as th
from tensorhold_server.persistence.log_format import FRAME, LogRecord, encode_frame, read_body, records, scan
from tests.persistence.in_process import restored
from tests.persistence.power import lay_out
from tests.persistence.workload import observe

_FIXTURE = Path(__file__).parent / "format_2"
_ODD_VALUES = (
    *(None, True, 0, 1, -1, 4, 1200, 2**40, 2**64, 0.5, float("inf"), [], {}, [0], [1200, 1200], [[]], {"": 0}),
    *("", "weight", "large", "counter", "data", "diff", "same", "zeros", "inline", "file", "cpu", "cuda:0", "../x"),
    *("int8", "float64", "U0", "object", "NC4HW4", "Assign", "UpdateRequest", "ReshapeRequest", "ReorderRequest"),
)


def logged_records(folder):
    """Each with its version."""
    bodies = [body for path in sorted(folder.glob("*.log")) for body in _bodies(path.read_bytes(), _number(path))]
    return [each for body in bodies for each in records(body)]


def _bodies(content, number):
    file = io.BytesIO(content)
    return [read_body(file, body) for body in scan(file, number).bodies]


def fuzz_frames(data):
    """Any bytes, and any body within a sound frame, give records that the bytes really hold, or a refusal."""
    frame = encode_frame(7, 0, [(1, LogRecord(1, b"", data))])
    assert _bodies(frame + data + bytes(FRAME.size), 7)[0] == frame[FRAME.size :]
    with suppress(ValueError):
        assert sum(len(record.blob) for _, record in records(memoryview(data))) <= len(data)


def fuzz_replay(data):
    """Altered records with valid checksums are refused, or else give a store that can be read."""
    choices = itertools.chain(data, itertools.repeat(0))

    def choose(options):
        return options[next(choices) % len(options)]

    entries = list(_records())
    for _ in range(choose((1, 1, 2, 3))):
        place = choose(range(len(entries)))
        version, record = entries[place]
        match choose(("head", "head", "head", "blob", "drop", "repeat", "kind", "version")):
            case "head":
                head = json.dumps(_altered(json.loads(bytes(record.head)), choose)).encode()
                entries[place] = version, record._replace(head=head)
            case "blob" if record.blob:
                blob, at = bytes(record.blob), choose(range(len(record.blob)))
                blob = blob[:at] + choose((b"", bytes([next(choices)]) + blob[at + 1 :]))
                entries[place] = version, record._replace(blob=blob)
            case "drop":
                del entries[place]
            case "repeat":
                entries.append((entries[-1][0] + choose((0, 1)), record))
            case "kind":
                entries[place] = version, record._replace(kind=choose((0, 1, 2, 3, 4, 5, 0x81)))
            case "version":
                entries[place] = choose((0, version - 1, version + 1, 2**64 - 1)), record

    log = min(_FIXTURE.glob("*.log"))
    files = {name: content for name, content in _files().items() if not name.endswith(".log")}
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder), files | {log.name: encode_frame(_number(log), 0, entries) + bytes(FRAME.size)})
        with suppress(th.FailedPreconditionError, th.OutOfMemoryError), restored(Path(folder), 4 << 20) as store:
            observe(store)


def _altered(value, choose):
    if not (value and isinstance(value, list | dict)) or choose(range(8)) == 7:
        return choose(_ODD_VALUES)
    key = choose(list(value) if isinstance(value, dict) else range(len(value)))
    match choose(range(10)):
        case 8:
            del value[key]
        case 9 if isinstance(value, dict):
            value[str(choose(_ODD_VALUES))] = value.pop(key)
        case _:
            value[key] = _altered(value[key], choose)
    return value


def _number(path):
    return int(path.stem.removeprefix("tensorhold-"), 16)


@functools.cache
def _records():
    return logged_records(_FIXTURE)


@functools.cache
def _files():
    return {path.name: path.read_bytes() for path in _FIXTURE.iterdir()}
