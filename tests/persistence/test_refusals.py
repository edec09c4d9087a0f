"""A server that cannot restore everything does not start, says how to go on, and changes nothing."""

import os

import pytest

import tensorhold as th
from tests import needs
from tests.persistence.disk import MIB, data_files, fingerprint, noise
from tests.servers import python


def refusal(folder, error=th.FailedPreconditionError, **options):
    (folder / "tensorhold-0123456789abcdef.safetensors").write_text("left by a crash, and not swept up")
    before = fingerprint(folder)
    with pytest.raises(error) as raised:
        th.embedded(data_dir=folder, **{"device": "cpu", **options})
    assert fingerprint(folder) == before
    return str(raised.value)


def alter_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 9), "has 9 bytes"),
        (alter_last_byte, "does not match"),
    ],
    ids=["missing", "truncated", "altered"],
)
def test_a_damaged_data_file_is_named(format_1, damage, cause):
    name = min(data_files(format_1))
    damage(format_1 / name)
    message = refusal(format_1)
    assert f"{name} {cause}" in message
    assert "from a backup" in message


def test_a_missing_manifest_is_not_taken_for_an_empty_store(format_1):
    (format_1 / "manifest.json").unlink()
    assert "manifest.json is missing" in refusal(format_1)


def test_another_programs_manifest_is_not_overwritten(folder):
    folder.mkdir()
    (folder / "manifest.json").write_text('{"name": "a web app"}')
    assert "another program's" in refusal(folder)


def test_a_newer_format_asks_for_an_upgrade(format_1):
    (format_1 / "manifest.json").write_text('{"tensorhold_format": 2}')
    assert "format 2, and this tensorhold reads format 1. Upgrade" in refusal(format_1)


def test_a_second_server_is_refused(saving):
    assert "another server is using it" in refusal(saving[1])


def test_a_file_in_the_directorys_place_is_refused(folder):
    folder.write_text("mine")
    with pytest.raises(th.FailedPreconditionError, match="Not a directory"):
        th.embedded(data_dir=folder, device="cpu")


def test_too_little_memory_is_refused_with_an_amount_that_works(folder):
    with th.embedded(data_dir=folder, device="cpu") as store:
        store.put("a", noise(5 * MIB + 1))
        store.copy("a", "shared")
    assert "Start with --memory 6MiB or more" in refusal(folder, th.OutOfMemoryError, memory="4MiB")
    with th.embedded(data_dir=folder, device="cpu", memory="6MiB") as store:
        assert list(store) == ["a", "shared"]


def test_a_missing_device_is_named(folder):
    with th.embedded(data_dir=folder, device=needs.device("opencl:0")) as store:
        store.put("a", [1])
    message = refusal(folder)
    assert "'a' was saved on opencl:0" in message
    assert "Start with --device opencl:0" in message


def test_a_change_to_any_byte_is_refused(format_1):
    nbytes = sum(path.stat().st_size for path in format_1.iterdir())
    program = python(
        """
        from pathlib import Path
        from tensorhold_server.devices import open_devices
        from tensorhold_server.memory import Memory
        from tensorhold_server.persistence import persisted
        from tensorhold_server.registry import Registry

        folder, memory, refused = Path(sys.argv[1]), Memory(open_devices(["cpu"])), 0
        for path in list(folder.iterdir()):
            with path.open("r+b", 0) as file:
                for place, byte in enumerate(file.read()):
                    os.pwrite(file.fileno(), bytes([byte ^ 1]), place)
                    try:
                        with persisted(folder, Registry(memory)):
                            pass
                    except th.FailedPreconditionError:
                        refused += 1
                    os.pwrite(file.fileno(), bytes([byte]), place)
        with persisted(folder, registry := Registry(memory)):
            print(refused, len(registry))
        """,
        format_1,
    )
    assert program.communicate()[0].split() == [str(nbytes), "7"]
