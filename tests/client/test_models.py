"""`th.torch`, on small modules. test_published_models.py has real ones."""

import asyncio
import contextlib
import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests import needs


@pytest.fixture(scope="module")
def torch():
    return needs.module("torch")


@pytest.fixture(scope="module")
def build(torch):
    """Makes a model with a tie, BatchNorm, an RNN and a buffer that checkpoints leave out, and with random weights."""
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.rnn = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)
            self.drop, self.head = nn.Dropout(), nn.Linear(4, 7)
            self.head.weight = self.embed.weight
            self.norm.running_mean += torch.rand(4)
            self.register_buffer("positions", torch.tensor([6, 2, 3]), persistent=False)

        def forward(self):
            return self.head(self.drop(self.rnn(self.norm(self.embed(self.positions)))[0]))

    def build(device="cpu"):
        with torch.device(device) if isinstance(device, str) else device:
            return Model()

    return build


def tensors_of(module):
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def output(module):
    return module().tolist()


def checkpoint(module):
    """As safetensors files are: without one of the tied names."""
    return {name: tensor for name, tensor in module.state_dict().items() if name != "head.weight"}


@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_a_module_follows_each_version_that_is_put(store, build, start):
    follower = build(start)
    store.put("m/stale", 0)
    for model in (build().eval(), build().eval()):
        version = th.torch.put_model(store, "m/", model)
        assert th.torch.attach_model(store, "m/", follower, device="cpu") == version
        assert output(follower) == output(model)
        assert follower.head.weight is follower.embed.weight
        assert list(dict(follower.named_parameters())) == list(dict(model.named_parameters()))
        assert follower.state_dict().keys() == model.state_dict().keys()
    assert store.get_many("m/").keys() == tensors_of(model).keys()


def test_tied_weights_are_stored_once_and_modules_share_the_stores_memory(local_store, torch):
    model = torch.nn.Sequential(*[torch.nn.Linear(512, 512, bias=False)] * 2)
    th.torch.put_model(local_store, "m/", model)
    assert local_store.info().devices["cpu"].held == 1 << 20
    th.torch.attach_model(local_store, "m/", model)
    local_store.delete_many("m/")
    assert local_store.info().devices["cpu"].pinned == 1 << 20


def test_a_checkpoint_may_lack_tied_names_and_computed_buffers_and_have_extras(host_store, build):
    model = build().eval()
    host_store.put_many(checkpoint(model) | {"unused": np.ones(3), "config": "text, which torch lacks"}, prefix="m/")
    skeleton = build(th.torch.meta_parameters())
    assert all(parameter.is_meta for parameter in skeleton.parameters())
    for follower in (build(), skeleton):
        th.torch.attach_model(host_store, "m/", follower)
        assert output(follower) == output(model)
        assert follower.head.weight is follower.embed.weight


def test_meta_parameters_keeps_ties_and_ends_with_its_block(torch):
    with th.torch.meta_parameters():
        tied = torch.nn.ParameterList([torch.nn.Parameter(torch.ones(1))] * 2)
    assert tied[0] is tied[1]
    assert (tied[0].is_meta, torch.nn.Linear(1, 1).weight.is_meta) == (True, False)


@pytest.mark.parametrize(
    ("start", "changes", "error", "message"),
    [
        ("cpu", {"norm.running_var": None}, th.NotFoundError, "attach to 'm/': it has no value for 'norm.running_var'"),
        ("cpu", {"embed.weight": None}, th.NotFoundError, "no value for 'embed.weight'"),
        ("meta", {}, th.NotFoundError, "no value for 'positions'.*meta_parameters"),
        ("cpu", {"head.bias": np.ones(8)}, th.InvalidArgumentError, r"'head.bias' has shape \(8,\), .* \(7,\)"),
        ("cpu", {"head.bias": np.ones(7, "int8")}, th.InvalidArgumentError, "'head.bias' is torch.int8"),
        ("cpu", {"head.weight": np.ones((7, 4), "float32")}, th.InvalidArgumentError, "stored values differ"),
    ],
)
def test_a_version_that_does_not_fit_changes_nothing(local_store, build, start, changes, error, message):
    stored = {name: value for name, value in (checkpoint(build()) | changes).items() if value is not None}
    local_store.put_many(stored, prefix="m/")
    before = tensors_of(follower := build(start))
    with pytest.raises(error, match=message):
        th.torch.attach_model(local_store, "m/", follower)
    assert all(tensor is before[name] for name, tensor in tensors_of(follower).items())
    assert follower.training


def test_no_python_runs_while_a_module_is_half_swapped(local_store, build):
    """So neither a signal handler nor another thread can find it that way."""

    def trace(*_):
        states.add(frozenset(table[key] is old for table, key, old in places))
        return trace

    th.torch.put_model(local_store, "m/", follower := build())
    tables = [table for each in follower.modules() for table in (each._parameters, each._buffers)]
    places, states = [(table, *item) for table in tables for item in table.items()], set()
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        th.torch.attach_model(local_store, "m/", follower)
    finally:
        sys.settrace(earlier)
    assert states == {frozenset([True]), frozenset([False])}


def test_what_has_no_values_or_is_no_model_is_refused(local_store, build, torch):
    version = th.torch.put_model(local_store, "m/", build())
    with pytest.raises(th.NotFoundError, match=r"none of the module's names: 'embed\.weight', .* more"):
        th.torch.attach_model(local_store, "m", build())
    (skeleton := build("meta")).norm.mask = torch.ones(1, device="meta")
    with pytest.raises(th.InvalidArgumentError, match=r"'norm\.mask' is on the meta device"):
        th.torch.attach_model(local_store, "m/", skeleton)
    for module, message in [
        (skeleton, "no values in 'positions'"),
        (build().state_dict(), "not a OrderedDict"),
        (torch.nn.ReLU(), "no parameters"),
        (torch.nn.LazyLinear(1), "no shape yet"),
    ]:
        with pytest.raises(th.InvalidArgumentError, match=f"cannot put the model 'm/': .*{message}"):
            th.torch.put_model(local_store, "m/", module)
    with pytest.raises(th.InvalidArgumentError, match=r"cannot put the model 'm': .* must end in '/'"):
        th.torch.put_model(local_store, "m", build())
    with pytest.raises(th.InvalidArgumentError, match="first argument is a Store"):
        th.torch.attach_model(build(), "m/", local_store)
    assert local_store.info().version == version


def test_a_module_takes_the_stored_floats_and_keeps_its_integers(local_store, build, torch):
    th.torch.put_model(local_store, "m/", model := build().eval(), dtype=torch.float16)
    assert local_store["m/positions"].dtype == np.int64
    local_store.put_many(tensors_of(model), prefix="all/", dtype="float16")
    expected = tensors_of(model.half())
    for prefix in ("m/", "all/"):
        th.torch.attach_model(local_store, prefix, follower := build("meta"))
        torch.testing.assert_close(tensors_of(follower), expected, rtol=0, atol=0)


def test_a_dtype_leaves_computed_buffers_as_they_are(local_store, torch):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("frequencies", model.bias.detach(), persistent=False)  # the same memory as one that is cast
    th.torch.put_model(local_store, "m/", model, dtype="bfloat16")
    assert local_store["m/bias"].dtype.name == "bfloat16"
    assert local_store.get("m/frequencies").tolist() == model.frequencies.tolist()


@pytest.mark.filterwarnings("ignore")  # torch has deprecated its own quantization
def test_state_that_is_neither_parameter_nor_buffer_is_refused_by_name(local_store, torch):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"scale": 2}

    quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    (hooked := torch.nn.Linear(2, 2)).register_state_dict_post_hook(lambda _, state, *rest: state.update(seed=1))
    th.torch.put_model(local_store, "m/", torch.nn.Linear(2, 2))
    for module, name in [(Scaled(2, 2), "_extra_state"), (quantized, "0.scale"), (hooked, "seed")]:
        for call in (th.torch.put_model, th.torch.attach_model):
            with pytest.raises(th.InvalidArgumentError, match=f"its state_dict has '{name}'"):
                call(local_store, "m/", module)


@pytest.fixture(scope="module")
def holding(torch):
    """Makes a module that keeps what `make` gives for its parameter, as a plain attribute or as a computed buffer."""

    def holding(make, buffer=False):
        module = torch.nn.Module()
        module.w = w = torch.nn.Parameter(torch.rand(2, 2))
        module.register_buffer("kept", make(w), persistent=False) if buffer else setattr(module, "kept", make(w))
        return module

    return holding


def test_a_parameter_is_replaced_in_plain_lists_and_dicts_too(local_store, holding):
    th.torch.put_model(local_store, "m/", model := holding(lambda w: None))
    with th.torch.meta_parameters():
        skeleton = holding(lambda w: ([w], {"w": w}))
    for follower in (skeleton, holding(lambda w: ([w], {"w": w}))):
        follower.kept[0].append(follower.kept)
        th.torch.attach_model(local_store, "m/", follower)
        assert follower.kept[0][0] is follower.kept[1]["w"] is follower.w
        assert follower.w.equal(model.w)


@pytest.mark.parametrize("skeleton", [False, True])
@pytest.mark.parametrize(
    ("make", "buffer", "message"),
    [
        (lambda w: [({"a": w.new_ones(2, device="meta")},)], False, r"'kept\[0\]\[0\]\[a\]' is on the meta device"),
        (lambda w: (1, w), False, r"'kept\[1\]' is 'w' in a tuple"),
        (lambda w: [w.detach()[0]], False, r"'kept\[0\]' is a view"),
        (lambda w: w.detach().t(), True, "'kept' is a view"),
    ],
)
def test_a_tensor_that_would_be_left_behind_is_refused(local_store, holding, skeleton, make, buffer, message):
    th.torch.put_model(local_store, "m/", holding(lambda w: None))
    with th.torch.meta_parameters() if skeleton else contextlib.nullcontext():
        before = (follower := holding(make, buffer)).w
    with pytest.raises(th.InvalidArgumentError, match=message):
        th.torch.attach_model(local_store, "m/", follower)
    assert follower.w is before


def test_a_parameter_keeps_its_class_and_attributes(local_store, torch):
    class Sharded(torch.nn.Parameter):
        pass

    local_store.put("m/0", [1.0, 2.0])
    (parameter := Sharded(torch.zeros(2))).axis = 1
    with th.torch.meta_parameters():
        module = torch.nn.ParameterList([parameter])
    assert (type(module[0]), module[0].axis, module[0].is_meta) == (Sharded, 1, True)
    th.torch.attach_model(local_store, "m/", module)
    assert (type(module[0]), module[0].axis, module[0].tolist()) == (Sharded, 1, [1, 2])


def test_meta_parameters_disturbs_no_other_thread(torch):
    """The other thread enters and leaves a block while this one is running torch's hooks."""

    def other():
        real = torch.nn.Linear(1, 1)
        with th.torch.meta_parameters():
            blocks.enter_context(th.torch.meta_parameters())
            return real.weight.is_meta, torch.nn.Linear(1, 1).weight.is_meta

    def hook(module, name, parameter):
        if name == "0":
            seen.append(pool.submit(other).result())

    seen, register = [], torch.nn.modules.module.register_module_parameter_registration_hook
    with ThreadPoolExecutor(1) as pool, register(hook), th.torch.meta_parameters(), contextlib.ExitStack() as blocks:
        assert torch.nn.ParameterList([torch.ones(1)])[0].is_meta
        pool.submit(blocks.close).result()
    assert seen == [(False, True)]


def test_a_checkpoint_may_lack_batchnorms_count(local_store, build):
    stored = checkpoint(model := build().eval()) | {"positions": model.positions}
    del stored["norm.num_batches_tracked"]
    local_store.put_many(stored, prefix="m/")
    for follower in (build(), build("meta")):
        th.torch.attach_model(local_store, "m/", follower)
        assert (output(follower), follower.norm.num_batches_tracked.item()) == (output(model), 0)


def test_a_wrapper_adds_nothing_to_the_names(local_store, build, torch):
    th.torch.put_model(local_store, "m/", torch.nn.DataParallel(model := build().eval()))
    assert local_store.get_many("m/").keys() == tensors_of(model).keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled_and_scripted_modules_follow_too(local_store, torch):
    x, models = torch.ones(2), [torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(4)]
    for follower in (torch.compile(models[2], backend="eager"), torch.jit.script(models[3])):
        for model in models[:2]:
            th.torch.put_model(local_store, "m/", torch.compile(model, backend="eager"))
            th.torch.attach_model(local_store, "m/", follower)
            assert torch.equal(follower(x), model(x))


def test_with_asyncio_they_are_awaited_and_a_cancelled_wait_changes_nothing(host_store, build):
    async def main():
        async with await th.aio.connect(host_store.address, transport=host_store.transport) as store:
            version = await th.torch.put_model(store, "m/", build())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(th.torch.attach_model(store, "m/", follower, newer_than=version), 0.01)
            assert follower.positions.is_meta
            waiting = asyncio.create_task(th.torch.attach_model(store, "m/", follower, newer_than=version, timeout=20))
            assert await th.torch.put_model(store, "m/", model) == await waiting

    model, follower = build().eval(), build("meta")
    asyncio.run(main())
    assert output(follower) == output(model)


def test_training_goes_on_from_an_optimizers_stored_state(host_store, build, torch):
    def step(model, optimizer):
        optimizer.zero_grad()
        model().square().sum().backward()
        optimizer.step()

    model = build().eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9))
    step(model, optimizer)
    host_store.put_tree("optimizer/", optimizer.state_dict())
    resumed = copy.deepcopy(model)
    restored = torch.optim.AdamW(resumed.parameters())
    restored.load_state_dict(host_store.get_tree("optimizer/", "torch"))
    assert restored.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    step(model, optimizer)
    step(resumed, restored)
    assert output(resumed) == output(model)


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_skeleton_goes_where_the_tensors_lie_and_a_real_module_stays(server_on, build):
    torch = needs.cuda_torch()
    with th.connect(server_on("cuda:0")) as store:
        th.torch.put_model(store, "m/", model := build().eval(), owned=True)
        for start, end in (("meta", "cuda"), ("cpu", "cpu"), ("cuda", "cuda")):
            th.torch.attach_model(store, "m/", follower := build(start))
            assert {tensor.device.type for tensor in tensors_of(follower).values()} == {end}
            torch.testing.assert_close(tensors_of(follower), tensors_of(model), check_device=False)


def test_importing_tensorhold_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, tensorhold; assert 'torch' not in sys.modules"], check=True)
