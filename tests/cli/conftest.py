import json

import pytest
from typer.testing import CliRunner

from tensorhold_server.__main__ import app


class Cli:
    """Runs commands in this process, against a real server."""

    def __init__(self, **variables):
        self.variables = {f"TENSORHOLD_{name.upper()}": str(value) for name, value in variables.items()}

    def __call__(self, *arguments, code=0):
        """Returns what it printed, or after a failure its message."""
        result = CliRunner().invoke(app, list(map(str, arguments)), env=self.variables, catch_exceptions=False)
        assert result.exit_code == code, result.output
        if not code:
            return result.stdout
        assert not result.stdout
        (message,) = result.stderr.splitlines()
        return message

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"), parse_constant=pytest.fail)


@pytest.fixture
def make_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli


@pytest.fixture
def cli(make_cli, local_store):
    return make_cli(address=local_store.address)
