"""Photographs and a pretrained model."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorhold as th
from tests import needs
from tests.oracle import assert_same_bits, stored
from tests.servers import python

RESNET = "timm/resnet18.a1_in1k"


def test_photographs_are_normalised_and_measured_on_the_server(store):
    data = needs.module("skimage.data")
    photos = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    frames = np.stack([photo[-300:, -451:] for photo in photos] * 2)
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    scale, bias = 1 / (255 * std), -mean / std
    expected = frames * scale + bias
    tensor = store.put("frames", frames, layout="NHWC")
    for layout in ("NCHW", "NCHW4c"):
        result = tensor.reorder(layout, dtype="float32", scale=scale, bias=bias)
        assert_same_bits(result.view(), stored(expected, "NHWC", layout))
        for op, value in zip(("min", "max", "mean", "std"), result.stats("NHW"), strict=False):
            np.testing.assert_allclose(value, getattr(expected.astype(float), op)((0, 1, 2)), rtol=1e-6)
            np.testing.assert_allclose(result.reduce(op, "NHW"), value, rtol=1e-6)


def test_every_tensor_of_resnet18_comes_back_bit_for_bit(store):
    weights = load_file(needs.model_file(RESNET))
    store.put_many(weights, prefix="resnet/")
    for name, array in weights.items():
        assert_same_bits(store.get(f"resnet/{name}"), array)


RESNET_18 = """
    import torch, torch.nn.functional as F
    from safetensors.torch import load_file

    def logits(w):
        def layer(x, conv, norm, stride):
            x = F.conv2d(x, w[f"{conv}.weight"], stride=stride, padding=w[f"{conv}.weight"].shape[-1] // 2)
            return F.batch_norm(x, *(w[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")))

        x = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
        x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in w else 1
            y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2", 1)
            x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
        return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])

    torch.set_num_threads(1)
    expected = logits({name: tensor.clone() for name, tensor in load_file(sys.argv[2]).items()})
    for _ in range(8):
        if not os.fork():
            weights = th.connect(sys.argv[1]).view_many("resnet/", "torch")
            os.write(1, f"{os.getpid()} {torch.equal(logits(weights), expected)}\\n".encode())
            sys.stdin.read()
            os._exit(0)
"""


@pytest.mark.slow
def test_eight_processes_run_resnet18_from_one_copy():
    needs.module("torch")
    psutil, path = needs.module("psutil"), needs.model_file(RESNET)
    with th.embedded(device="cpu") as store:
        store.put_many(load_file(path), prefix="resnet/")
        nbytes = store.info().devices["cpu"].held
        with python(RESNET_18, store.address, path) as parent:
            pids, same = zip(*(parent.stdout.readline().split() for _ in range(8)), strict=True)
            maps = [
                each
                for pid in pids
                for each in psutil.Process(int(pid)).memory_maps()
                if "memfd:tensorhold" in each.path
            ]
    assert same == ("True",) * 8
    assert sum(each.rss for each in maps) > 7.9 * nbytes
    assert sum(each.pss for each in maps) < 1.1 * nbytes
