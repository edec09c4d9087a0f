import shutil
from pathlib import Path

import pytest

from tensorhold_server.store import lifetimes
from tests.persistence.in_process import MINIATURE, ManualAlarm, override, serving

HERE = Path(__file__).parent


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def format_1(folder):
    """A copy of the committed directory."""
    return shutil.copytree(HERE / "format_1", folder)


@pytest.fixture
def format_2(folder):
    """A copy of the committed directory, whose server was killed in the middle of its second checkpoint."""
    return shutil.copytree(HERE / "format_2", folder)


@pytest.fixture
def manual(monkeypatch):
    """For servers in this process, which then do nothing in the background."""
    override({"Alarm": ManualAlarm}, monkeypatch.setattr)
    monkeypatch.setattr(lifetimes, "Alarm", ManualAlarm)


@pytest.fixture
def miniature(manual, monkeypatch):
    override(MINIATURE, monkeypatch.setattr)


@pytest.fixture
def saving(folder, manual):
    """An empty store that saves in `folder`, and the function that makes a checkpoint."""
    with serving(folder) as (store, disk):
        yield store, disk.checkpoints.make
