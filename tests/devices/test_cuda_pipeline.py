"""The main job on a GPU, from end to end, through the kernels that are compiled for large work."""

import re
import sys

import numpy as np
import pytest

from tests import needs, servers
from tests.oracle import assert_same_bits, stored

# A server that waits for each specialised program, where it would run the general one meanwhile, and names it.
WAITING_SERVER = """
from tensorhold_server.__main__ import main
from tensorhold_server.devices.compiling import CompileQueue
from tensorhold_server.devices.gpu.program import Program

def wait_for(queue, key):
    queue.order([key])
    queue.wait()
    if isinstance(key, Program):
        print("specialised:", key.kernel.name, flush=True)
    return queue.ready[key]

CompileQueue.get_if_ready = wait_for
main()
"""
VIEWER = """
    with th.connect(sys.argv[1]) as store:
        view = store.view(sys.argv[2], "cupy", copy=False)
        np.savez(sys.argv[3], values=view.get(), most=view[-1].max().get())
"""


@pytest.mark.gpu
def test_photographs_are_normalised_by_tuned_kernels_and_viewed_with_cupy_in_another_process(monkeypatch, tmp_path):
    data = needs.module("skimage.data")
    photos = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    frames = np.stack([np.roll(photo[-300:, -451:], 50 * shift, 1) for shift in range(6) for photo in photos])
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    scale, bias = 1 / (255 * std), -mean / std
    expected = frames * scale + bias
    channels = np.ascontiguousarray(expected.reshape(-1, 3).T, float)

    monkeypatch.setattr(servers, "COMMAND", [sys.executable, "-c", WAITING_SERVER])
    with servers.Server("--device", needs.device("cuda:0")) as server, server.connect("grpc") as store:

        def specialised_launches():
            return len(re.findall("^specialised:", server.log, re.MULTILINE))

        uploaded = store.put("frames", frames, layout="NHWC")
        for layout, spelling in (("NCHW", "NCHW"), ("NC4HW4", "NCHW4c")):
            at_first = specialised_launches()
            result = uploaded.reorder(layout, dtype="float32", scale=scale, bias=bias, into=layout)
            after_reorder = specialised_launches()

            # The view comes first: a later call would make up for a wait that the reorder had forgotten.
            with servers.python(VIEWER, server.address, layout, tmp_path / "viewed.npz") as viewer:
                assert viewer.wait() == 0
            with np.load(tmp_path / "viewed.npz") as viewed:
                assert_same_bits(viewed["values"], stored(expected, "NHWC", spelling))
                assert viewed["most"] == expected[-1].max()

            stats = result.stats("NHW")
            for op in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(getattr(stats, op), getattr(channels, op)(1), rtol=1e-6)
            assert result.device == "cuda:0"
            assert at_first < after_reorder < specialised_launches()
