"""What people look for first: the version, and help in their own words."""

import re

import typer
from typer.testing import CliRunner

import tensorhold as th
from tensorhold_server.__main__ import app


def command_lines(command, words=()):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, (*words, name))


def test_no_help_shows_a_python_type():
    command = typer.main.get_command(app)
    lines = list(command_lines(command))
    assert ("token", "create") in lines
    for words in lines:
        text = CliRunner().invoke(app, [*words, "--help"]).stdout
        assert "Usage:" in text
        assert not re.findall(r"<[a-z].*?>", text), words


def test_every_command_that_reports_takes_json():
    commands = typer.main.get_command(app).commands
    commands = {**commands, **commands["token"].commands}
    lacking = {name for name, command in commands.items() if not any("--json" in each.opts for each in command.params)}
    assert lacking == {"demo", "serve", "token", "ui"}


def test_the_package_the_command_and_the_server_give_one_version(cli):
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", th.__version__)
    assert cli("--version") == f"tensorhold {th.__version__}\n"
    assert cli.json("info")["server_version"] == th.__version__
    assert f"tensorhold {th.__version__}" in cli("info")
