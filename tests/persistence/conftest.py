import contextlib
import shutil
import sys
from pathlib import Path

import pytest

import tensorhold as th
from tests import servers

HERE = Path(__file__).parent


class Faults:
    """The orders for launcher.py, and its notes."""

    def __init__(self, folder):
        self.folder = folder

    @property
    def steps(self):
        return (self.folder / "steps").read_text().split()

    @contextlib.contextmanager
    def __call__(self, action, when):
        (self.folder / "steps").write_text("")
        (self.folder / "fault").write_text(f"{action} {when}")
        try:
            yield
        finally:
            (self.folder / "fault").unlink()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Makes each `Server` run under launcher.py."""
    monkeypatch.setattr(servers, "COMMAND", [sys.executable, "-P", str(HERE / "launcher.py"), str(tmp_path)])
    return Faults(tmp_path)


@pytest.fixture
def format_1(folder):
    """A copy of the committed directory."""
    return shutil.copytree(HERE / "format_1", folder)


@pytest.fixture(scope="module")
def _saving_server(tmp_path_factory):
    with th.embedded(data_dir=tmp_path_factory.mktemp("data"), device="cpu") as store:
        yield store


@pytest.fixture
def saving(_saving_server):
    """An empty store that saves, and its directory. For tests that need no restart."""
    _saving_server.delete_many(list(_saving_server))
    _saving_server.flush()
    return _saving_server, Path(_saving_server.info().data_dir)
