"""The commands in docs/protocol.md, run as they are written, by a client that has only reflection."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from tensorhold._common.protocol import wire
from tests import needs
from tests.servers import Server

MANUAL = (Path(__file__).parents[2] / "docs/protocol.md").read_text()


def documents(text):
    return [json.loads(each) for each in re.findall(r"^\{.*?^\}", text, re.MULTILINE | re.DOTALL)]


def test_grpcurl_performs_all_six_rpcs_by_the_documented_commands(tmp_path):
    needs.require(shutil.which("grpcurl"), "grpcurl")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL))
    assert set(re.findall(r"^rpc (\w+)", script, re.MULTILINE)) >= set(list(wire.METHODS)[:6])
    with Server() as server:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        variables = {**os.environ, "TENSORHOLD_ADDRESS": server.address, "PATH": path}
        said = subprocess.check_output(
            ["bash", "-euo", "pipefail", "-c", script], env=variables, cwd=tmp_path, text=True
        )
        store, sent = server.connect(), np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
        np.testing.assert_array_equal(store.get("image"), np.concatenate([sent, sent + 6]))
        np.testing.assert_array_equal(store.get("planes"), sent.transpose(2, 0, 1))
    answers = documents(said)
    assert answers[0] == {"status": "SERVING"}
    assert [answer["data"] for answer in answers if "data" in answer] == re.findall(r'"data": "(\S+?)"`, which', MANUAL)


def test_the_manual_gives_each_methods_number():
    numbers = {name: int(number) for number, name in re.findall(r"^\| (\d+) \| `(\w+)`", MANUAL, re.MULTILINE)}
    assert numbers == {name: method.number for name, method in wire.METHODS.items()}
