"""The installed command, with real pipes, terminals, signals and servers of its own."""

import contextlib
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import tensorhold as th
from tensorhold._cli import demo
from tensorhold._common.protocol.discovery import find_server
from tests import needs
from tests.servers import COMMAND, Server

MANUAL = Path(__file__).parents[2] / "docs/command-line.md"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def start(store, *arguments, env=None, **streams):
    env = {**os.environ, "TENSORHOLD_ADDRESS": store.address, **(env or {})}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=env, **(streams or PIPES))


def on_a_terminal(store, *arguments, columns):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": str(columns)}
    shown = b""
    with start(store, *arguments, env=env, stdout=theirs, stderr=theirs), contextlib.suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    os.close(ours)
    return shown.decode()


def test_the_manuals_examples_run(make_cli, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        Image.new("RGB", (16, 12), (number, 51, 255)).save(tmp_path / f"photos/{number}.png")
    save_file({"weight": np.eye(3)}, tmp_path / "model.safetensors")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE))
    with Server("--data-dir", tmp_path / "data") as server:
        for line in script.splitlines():
            program, *arguments = shlex.split(line)
            assert program == "tensorhold"
            printed = make_cli(address=server.address)(*arguments)
        with server.connect("grpc", token=printed) as store:
            assert list(store) == ["input", "photos", "photos.files", "rows"]
    assert np.load(tmp_path / "input.npy")[0, :, 0, 0] == pytest.approx([0, 0.2, 1])


def test_the_demo_takes_photographs_of_any_size_and_kind(make_cli):
    data = Path(needs.module("skimage.data").__file__).parent
    Image.fromarray(np.arange(600, dtype="u2").reshape(20, 30)).save("deep.png")
    account = make_cli()("demo", data / "rocket.jpg", data / "camera.png", data / "logo.png", "deep.png")
    assert "float32 4x3x224x224 NCHW4c" in account
    assert account.count("\nok ") == 3


def test_the_demo_fails_when_a_result_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_SIDE", 16)
    monkeypatch.setattr(th.Tensor, "copy_to_host", lambda tensor: np.zeros(tensor.shape))
    with pytest.raises(th.TensorholdError, match="every value"):
        demo.demo()
    assert "8 generated frames" in capsys.readouterr().out


def test_a_closed_pipe_ends_a_command_quietly(local_store):
    local_store.put_many({f"tensor{number}": number for number in range(9)})
    reader, writer = os.pipe()
    os.close(reader)
    with start(local_store, "ls", stdout=writer, stderr=subprocess.PIPE) as command:
        os.close(writer)
        assert (command.stderr.read(), command.wait()) == (b"", 141)


def test_ctrl_c_ends_a_watch_with_one_line(local_store):
    since = local_store.put("x", 0).version - 1
    # A shell starts a background job with SIGINT ignored, and the child would inherit that.
    heed_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start(local_store, "watch", "--since", since, preexec_fn=heed_sigint, **PIPES) as command:
        try:
            assert "changed  x" in command.stdout.readline()
            command.send_signal(signal.SIGINT)
            assert (command.communicate(timeout=30)[1], command.returncode) == ("tensorhold: interrupted\n", 130)
        finally:
            command.kill()


def test_a_narrow_terminal_loses_columns_and_no_part_of_a_name(local_store, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    local_store.create("[bold]a/rather/long/name", (2, 3))
    shown = on_a_terminal(local_store, "ls", columns=44)
    assert "\x1b[36m[bold]a/rather/long/name\x1b[0m" in shown
    assert re.sub(r"\x1b\[\d+m", "", shown).splitlines()[0].split() == ["name", "shape", "dtype"]


def test_a_large_transfer_has_a_progress_bar(local_store, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (80 << 20,))
    assert "80.0/80.0 MiB" in on_a_terminal(local_store, "put", tmp_path / "x.npy", columns=80)


def test_a_client_command_loads_no_device_code(local_store):
    imports = start(local_store, "health", env={"PYTHONPROFILEIMPORTTIME": "1"}).communicate()[1]
    assert "grpc_health" in imports
    assert not re.search(r"tensorhold_server\.devices|llvmlite|cupy|pyopencl|PIL", imports)


def test_the_clients_commands_work_without_what_only_unix_has(local_store, tmp_path):
    program = """
        import os, select, signal, socket, sys
        # These make their own arrangements.
        import concurrent.futures.thread, grpc, multiprocessing.reduction, numpy, rich.console, tempfile, typer
        import zoneinfo

        for module, names in {
            os: "fork register_at_fork geteuid getuid set_blocking memfd_create eventfd O_CLOEXEC O_DIRECTORY"
            " O_NOFOLLOW sched_getaffinity sched_setaffinity sched_yield pread preadv posix_fadvise fdatasync",
            select: "poll epoll",
            signal: "SIGHUP SIGKILL SIGALRM SIGPIPE SIGUSR1 setitimer pthread_sigmask",
            socket: "AF_UNIX CMSG_SPACE SCM_RIGHTS MSG_NOSIGNAL MSG_CMSG_CLOEXEC MSG_DONTWAIT",
        }.items():
            for name in names.split():
                delattr(module, name)
        sys.modules.update(fcntl=None, resource=None, termios=None)
        sys.platform = "win32"
        from tensorhold_server.__main__ import main
        main()
    """
    environment = {
        "TENSORHOLD_ADDRESS": local_store.address,
        "TENSORHOLD_TOKEN": find_server(local_store.address).token,
    }

    def run(*arguments):
        command = [sys.executable, "-c", textwrap.dedent(program), *arguments]
        return subprocess.run(command, env={**os.environ, **environment}, cwd=tmp_path, **PIPES)

    np.save(tmp_path / "x.npy", np.arange(1 << 20))
    assert run("put", "x.npy").stderr == ""
    assert run("get", "x", "y.npy").stderr == ""
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.arange(1 << 20))
    assert "the server needs Linux" in run("serve", "--listen", "127.0.0.1:0", "--no-persist").stderr


def test_the_shell_is_offered_names_that_are_safe_to_evaluate(local_store):
    local_store.put_many(dict.fromkeys(["model/a", "model/b", "mean", "m$(x)", "other"], 0))
    env = {"_TENSORHOLD_COMPLETE": "complete_bash", "COMP_WORDS": "tensorhold show m", "COMP_CWORD": "2"}
    assert start(local_store, env=env).communicate()[0].split() == ["mean", "model/"]


def test_mutual_tls_and_a_token_reach_a_server_and_health_needs_no_token(make_cli):
    needs.require(shutil.which("openssl"), "openssl")
    for name in ("server", "client"):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.pem"
        more = f"-keyout {name}.key -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(["openssl", *request.split(), *more.split()], check=True, capture_output=True)
    tls = ["--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca", "client.pem"]
    with Server(*tls, env={"TENSORHOLD_TOKEN": "a-token-of-some-length"}) as server:
        remote = {"address": server.address, "transport": "grpc", "tls_ca": "server.pem"}
        mutual = {**remote, "tls_client_cert": "client.pem", "tls_client_key": "client.key"}
        assert "gRPC" in make_cli(**mutual, token="a-token-of-some-length")("info")
        assert make_cli(**mutual)("health") == "SERVING\n"
        assert "token" in make_cli(**mutual)("info", code=5)
        assert "no healthy server" in make_cli(**remote)("health", code=4)
        assert "made no token" in make_cli(**remote)("token", code=1)
    assert "no server of this user" in make_cli(**remote)("token", code=4)
