"""A short run of each fuzzer and of the soak, and the faults that longer runs have found."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.layout import parse_layout
from tensorhold.v1 import store_pb2 as pb
from tests import needs

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run(script, *arguments, cwd):
    done = subprocess.run([sys.executable, SCRIPTS / script, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done


@pytest.mark.slow
def test_a_short_run_of_each_fuzzer_finds_nothing(tmp_path):
    needs.require(importlib.util.find_spec("atheris"), "the atheris package")
    assert (
        "Done 3000 runs"
        in run("fuzz.py", "all", "-runs=3000", "-seed=1", "-len_control=0", "-max_len=128", cwd=tmp_path).stderr
    )


@pytest.mark.slow
def test_a_short_soak_finds_no_wrong_value_and_leaves_nothing_held(tmp_path):
    options = "--seconds 2.5 --warm-up 0 --clients 4 --pause 0.005 --life 2 --lease 2"
    assert "no wrong value" in run("soak.py", *options.split(), cwd=tmp_path).stdout


@pytest.mark.parametrize("nbytes", [1, 1 << 20])
def test_an_empty_data_field_overrides_an_earlier_one_as_protobuf_has_it(nbytes):
    raw = pb.CopyFromHostRequest(data=bytes(nbytes)).SerializeToString() + b"z\0"
    assert wire.decode_with_data(pb.CopyFromHostRequest, raw)[1] == pb.CopyFromHostRequest.FromString(raw).data == b""


@pytest.mark.parametrize(
    "text", ["\ufb01", "NC" + " " * 1000], ids=["a ligature for FI", "padding that a cache would keep"]
)
def test_a_layout_is_short_and_in_ascii(text):
    with pytest.raises(th.InvalidArgumentError, match="ASCII"):
        parse_layout(text)


def test_an_empty_index_of_a_vast_shape_takes_no_memory(local_store):
    tensor, rows = local_store.put("x", np.ones((2, 3))), np.empty((1 << 50, 0), int)
    assert tensor[rows].shape == (1 << 50, 0, 3)
    tensor[rows] = 0
    assert tensor.sum() == 6
