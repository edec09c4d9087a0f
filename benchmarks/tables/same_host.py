"""Same host: the local socket, on the CPU."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, Array, noise, prime, resnet50, same, stamp, touch
from benchmarks.many_clients import many_clients
from benchmarks.peers import Client
from benchmarks.processes import talking_to
from benchmarks.rows import OURS, Figures, Row, Skip, Target
from benchmarks.timing import Side, Timed
from benchmarks.transfers import Batch, copying, putting, putting_many, transfer_row

_SHARING = ("Ray", "Vineyard")


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("put 256 MiB into fresh memory", partial(_put_fresh, bench), [Target(_SHARING, 4)])
    yield Row("put 1 KiB", partial(_put_small, bench), [Target(("Redis",), 2), Target(_SHARING)])
    yield transfer_row(bench, "get 1 KiB", "get", "local", (KIB,))
    yield Row("16 clients × 50 puts and gets of 1 KiB", partial(_many_clients, bench), [Target(("Redis",), 1)])
    for mib in (16, 64, 256):
        yield transfer_row(bench, f"put {mib} MiB over a name", "put", "local", (mib * MIB,))
    yield Row("attach 256 MiB and touch", lambda: _attach(bench, {"x": noise((256 * MIB,))}), [Target(("Ray",), 20)])
    yield Row("put_many ResNet-50", partial(_put_model, bench), [Target(("np.copyto",), 0.9), Target(_SHARING)])
    yield Row("view_many ResNet-50 and touch", lambda: _attach(bench, resnet50()), [Target(_SHARING)])
    yield Row("attach_model distilgpt2", partial(_attach_model, bench), [Target(("safetensors",), 10)])
    yield Row("commit to wake-up", partial(_wake_up, bench), [Target(("Redis",))])


def _put_fresh(bench: Bench) -> Figures:
    """It is the first row, so the servers are new, and nothing is deleted: no store has memory to reuse."""
    array, names = noise((256 * MIB,)), map(str, itertools.count())

    def side(client: Client) -> Side:
        def put() -> str:
            client.put(name := next(names), array)
            return name

        return Side(put, lambda name: same(client.get(name), array), partial(prime, GIB))

    sides = {label: side(client) for label, client in bench.clients("local", "ray", "vineyard").items()}
    return bench.race(sides | {"np.copyto": copying(array)}, rounds=2 if bench.quick else 5)


def _put_small(bench: Bench) -> Figures:
    return bench.race(putting(bench.clients("local", "redis", "ray", "vineyard", "bare_socket"), noise((KIB,))))


def _many_clients(bench: Bench) -> Figures:
    clients = itertools.islice(bench.clients("local", "redis").items(), 2)  # at this size its settings are all alike
    return bench.race({label: many_clients(bench, client, 16) for label, client in clients})


def _put_model(bench: Bench) -> Figures:
    weights = resnet50()
    floor = copying(noise((sum(array.nbytes for array in weights.values()),)))
    return bench.race(putting_many(bench.clients("local", "ray", "vineyard"), weights) | {"np.copyto": floor})


def _attach(bench: Bench, arrays: Batch) -> Figures:
    """Another process views a batch that it has not seen. Earlier ones are kept, so no page is mapped already."""

    def side(client: Client) -> Side:
        client.put("ready", noise((KIB,)))
        attach, prefixes = bench.for_row(client.reader()), []

        def publish() -> None:
            stamp(*arrays.values())
            prefixes.append(f"{len(prefixes)}/")
            client.put_many(prefixes[-1], arrays)

        return Side(lambda: Timed(*attach(prefixes[-1])), lambda total: total == touch(*arrays.values()), publish)

    clients = bench.clients("local", "ray", "vineyard")
    return bench.race({label: side(client) for label, client in clients.items()}, rounds=2 if bench.quick else 5)


def _attach_model(bench: Bench) -> Figures:
    """Random weights in distilgpt2's shapes. We attach a new skeleton. safetensors fills a model from a warm file."""
    torch, transformers = bench.optional("torch"), bench.optional("transformers")
    if not (torch and transformers):
        raise Skip("it needs torch and transformers")
    from safetensors.torch import load_model, save_model

    build = partial(transformers.GPT2LMHeadModel, transformers.GPT2Config(n_layer=6))
    store, path, model = bench.store(), str(bench.folder() / "model.safetensors"), build()
    save_model(model, path)
    store.load(path, prefix="gpt2/")
    loaded, skeletons, expected = copy.deepcopy(model), [model], model.state_dict()

    def new_skeleton() -> None:
        with torch.device("meta"):
            skeletons[0] = build().eval()  # as a server's is. The peer changes no mode either

    def attach(*, touching: bool) -> None:
        th.torch.attach_model(store, "gpt2/", skeletons[0])
        if touching:
            touch(*(parameter.numpy() for parameter in skeletons[0].parameters()))

    def has_the_weights(module: Any) -> bool:
        return all(torch.equal(tensor, expected[name]) for name, tensor in module.state_dict().items())

    ours = Side(partial(attach, touching=False), lambda _: has_the_weights(skeletons[0]), new_skeleton)
    blank = loaded.lm_head.weight.detach().zero_
    theirs = Side(partial(load_model, loaded, path), lambda _: has_the_weights(loaded), blank)
    touching = ours._replace(run=partial(attach, touching=True))
    return bench.race({OURS: ours, "tensorhold and touch": touching, "safetensors": theirs})


def _wake_up(bench: Bench) -> Figures:
    """From the start of a put until a watcher in another process hears its name. Redis pipelines SET and PUBLISH."""
    array, names = noise((KIB,)), map(str, itertools.count())

    def side(publish: Callable[[str, Array], Any], listen: Callable[..., None], address: str) -> Side:
        pipe = bench.for_row(talking_to(listen, address))
        pipe.recv()

        def run() -> Timed:
            name, start = next(names), time.monotonic()
            publish(name, array)
            if not pipe.poll(10):
                raise TimeoutError("the watcher did not wake")
            woke, heard = pipe.recv()
            return Timed(woke - start, heard == name)

        return Side(run, bool, partial(time.sleep, 0.0005))  # for the watcher to fall asleep again

    store, redis = bench.store(), bench.clients("local", "redis").get("Redis")
    sides = {OURS: side(store.put, _watch, store.address)}
    if redis:
        sides["Redis, pub/sub"] = side(redis.publish, _subscribe, redis.url)
    return bench.race(sides)


def _watch(pipe: Connection, address: str) -> None:
    commits = th.connect(address).watch()
    pipe.send("listening")
    for commit in commits:
        pipe.send((time.monotonic(), "".join(commit.changed)))


def _subscribe(pipe: Connection, url: str) -> None:
    from benchmarks.peers.redis import subscribe

    names = subscribe(url)
    pipe.send("listening")
    for name in names:
        pipe.send((time.monotonic(), name))
