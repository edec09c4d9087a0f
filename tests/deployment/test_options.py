import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import tensorhold as th
from tensorhold._common.protocol import addresses
from tensorhold_server.command import serve
from tensorhold_server.settings import parse_settings
from tests.servers import Server


def parsed(**options):
    return parse_settings(options, str, saves=True)


@pytest.fixture
def command():
    app = typer.Typer(add_completion=False)
    app.command()(serve)
    return app


@pytest.mark.parametrize(
    ("option", "written", "field", "meant"),
    [
        ("memory", "8 GiB", "memory", 8 << 30),
        ("memory", "1.5g", "memory", 3 << 29),
        ("memory", 4096, "memory", 4096),
        ("memory", " ", "memory", None),
        ("socket_mode", "0660", "socket_mode", 0o660),
        ("socket_mode", 0o660, "socket_mode", 0o660),
        ("device", "CUDA:0", "devices", ("cuda:0",)),
        ("device", ["cpu, cuda:0", "opencl"], "devices", ("cpu", "cuda:0", "opencl")),
        ("listen", ":7421", "listen", "localhost:7421"),
        ("listen", "7421", "listen", "localhost:7421"),
        ("listen", "[::1]", "listen", "[::1]:7420"),
        ("lease", "2m", "lease", 120),
        ("kernel_timeout", 0.5, "kernel_timeout", 0.5),
        ("data_dir", "~/tensors", "data_dir", Path.home() / "tensors"),
        ("no_persist", "Yes", "data_dir", None),
        ("log_level", "DEBUG", "log_level", "debug"),
    ],
)
def test_an_option_is_read_as_people_write_it(option, written, field, meant):
    assert getattr(parsed(**{option: written}), field) == meant


def test_each_port_has_a_default_data_directory_of_its_own(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert parsed().data_dir == Path("/data/tensorhold/7420")
    monkeypatch.setenv("XDG_DATA_HOME", "")
    assert parsed(listen=":80").data_dir == Path.home() / ".local/share/tensorhold/80"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("--data-dir d --no-persist", {}, "--data-dir and --no-persist contradict"),
        ("--tls-cert c --tls-key k --plaintext", {}, "--tls-cert and --plaintext contradict"),
        ("--tls-cert c", {}, "--tls-cert needs --tls-key"),
        ("--tls-client-ca c", {}, "--tls-client-ca needs --tls-cert"),
        ("--memory lots", {}, "--memory: 'lots' is not a size"),
        ("--memory 0", {}, "--memory: '0' is out of range"),
        ("--socket-mode 680", {}, "--socket-mode: '680' is not an octal mode"),
        ("--device gpu", {}, "--device: 'gpu' is not a device"),
        ("--listen host:99999", {}, "--listen: 'host:99999' is not an address"),
        ("--lease nan", {}, "--lease: 'nan' is not a time"),
        ("--lease 0", {}, "--lease: '0' is not a time"),
        ("", {"TENSORHOLD_MEMORY": "-1"}, "TENSORHOLD_MEMORY: '-1' is not a size"),
        ("", {"TENSORHOLD_TOKEN": "s3cret", "TENSORHOLD_NO_AUTH": "1"}, "TENSORHOLD_TOKEN and TENSORHOLD_NO_AUTH"),
        ("", {"TENSORHOLD_TOKEN": "s3cret\u00e9"}, "TENSORHOLD_TOKEN: a token is"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(command, arguments, variables, message):
    result = CliRunner().invoke(command, arguments, env=variables)
    assert result.exit_code == 2
    assert result.output.startswith(f"error: {message}")
    assert result.output.count("\n") == 1
    assert "s3cret" not in result.output


def test_variables_set_options_and_the_command_line_overrules_them(tmp_path):
    variables = {
        "TENSORHOLD_MEMORY": "64 MiB",
        "TENSORHOLD_SOCKET": str(tmp_path / "s"),
        "TENSORHOLD_SOCKET_MODE": "0660",
        "TENSORHOLD_DEVICE": "cpu,auto",
        "TENSORHOLD_DATA_DIR": str(tmp_path / "overruled"),
        "TENSORHOLD_METRICS": "",
        "TENSORHOLD_ALLOW_KERNELS": "",
    }
    server = Server(env=variables)
    server.options = ["--no-persist"]
    with server, th.connect(tmp_path / "s") as store:
        assert store.info().devices["cpu"].limit == 64 << 20
        assert (tmp_path / "s").stat().st_mode & 0o777 == 0o660
        assert not (tmp_path / "overruled").exists()
        assert "device auto: using" in server.log


def test_two_servers_with_default_options_save_apart_and_say_where():
    servers = Server(), Server()
    for server in servers:
        server.options = []
    with servers[0], servers[1]:
        for server in servers:
            server.connect().put("port", [addresses.split_address(server.address)[1]])
            assert server.stop() == 0
            folder = Path(os.environ["XDG_DATA_HOME"], "tensorhold", server.address.split(":")[1])
            assert {f"data_dir={folder}", f"token_in={folder}/token"} <= set(server.log.split())
            assert list(folder.rglob("*.safetensors"))


def test_embedded_reads_the_same_options_and_ignores_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORHOLD_DATA_DIR", str(tmp_path / "ignored"))
    monkeypatch.setenv("TENSORHOLD_TOKEN", "another server's")
    with th.embedded(memory="8 MiB", device="CPU", transport="grpc") as store:
        assert store.info().devices["cpu"].limit == 8 << 20
    assert not (tmp_path / "ignored").exists()
    with pytest.raises(th.InvalidArgumentError, match="no option 'memroy'"):
        th.embedded(memroy="8G")
    with pytest.raises(th.InvalidArgumentError, match="socket_mode=: '660' is not an octal mode"):
        th.embedded(socket_mode=660)


def test_importing_the_command_loads_neither_a_device_nor_grpc():
    code = "import sys, tensorhold_server.command; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "tensorhold_server.command" in loaded
    assert not loaded & {"grpc", "llvmlite", "prometheus_client", "tensorhold_server.devices"}


def test_the_manual_lists_every_option(command):
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    flags = {parameter.opts[0] for parameter in typer.main.get_command(command).params}
    assert set(re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE)) == flags
