"""Programs that the tests run on a lab's hosts, through `Remote`. Each imports its framework only there."""

import hashlib

import ml_dtypes  # noqa: F401 (teaches NumPy the name of bfloat16)
import numpy as np

import tensorhold as th

MODEL = "distilbert/distilgpt2"


def bits(array):
    """What two arrays must share to be the same, bit for bit."""
    return str(array.dtype), array.shape, hashlib.sha256(np.ascontiguousarray(array).view(np.uint8)).hexdigest()


def _bits_of_torch(tensor):
    import torch

    raw = tensor.detach().contiguous().view(torch.uint8).numpy()
    return bits(raw.view(str(tensor.dtype).removeprefix("torch.")))


def _pretrained(dtype):
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, local_files_only=True)


class Trainer:
    def __init__(self):
        import torch

        torch.manual_seed(0)
        self._store, self._model = th.connect(), _pretrained(torch.float32)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-6, fused=True)

    def step_and_publish(self, prefix):
        """The release's number, and what each of its tensors must be."""
        import torch

        tokens = torch.randint(self._model.config.vocab_size, (1, 16))
        self._model(tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        weights = {name: weight.detach().bfloat16() for name, weight in self._model.named_parameters()}
        self._store.put_many(weights, prefix=prefix, replace=True)
        release = self._store.publish(prefix)
        release.wait(timeout=60)
        return release.number, {name: _bits_of_torch(weight) for name, weight in weights.items()}


class FsdpRank:
    def __init__(self, rank, ips):
        import torch
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo", f"tcp://{ips[0]}:29500", world_size=len(ips), rank=rank)
        self._rank, self._ranks, self._model = rank, len(ips), _pretrained(torch.bfloat16)
        self._whole = {name: tensor.clone() for name, tensor in self._model.state_dict().items()} if rank == 0 else {}
        mesh = torch.distributed.init_device_mesh("cpu", (len(ips),))
        for module in [*self._model.transformer.h, self._model]:
            fully_shard(module, mesh=mesh)

    def publish(self, prefix, tag):
        state = self._model.state_dict()
        th.connect().publish_part(prefix, state, tag=tag, part=self._rank, parts=self._ranks).wait(timeout=60)

    def chunks(self, axes, rank, ranks):
        """What torch.chunk makes of the model as it was before it was sharded. `axes` is by the end of a name."""

        def chunk(name, tensor):
            axis = next((axis for end, axis in axes.items() if name.endswith(end)), None)
            return tensor if axis is None else tensor.chunk(ranks, axis)[rank]

        return {name: _bits_of_torch(chunk(name, tensor)) for name, tensor in self._whole.items()}


class TableReader:
    """A Dask scheduler and its client. The workers are on other hosts."""

    def __init__(self, ip, prefix):
        from dask.distributed import Client, LocalCluster

        cluster = LocalCluster(
            n_workers=0, host=ip, protocol="tcp", scheduler_port=8786, processes=False, dashboard_address=None
        )
        self._dask, self._store, self._prefix = Client(cluster), th.connect(), prefix

    def wait_for_workers(self, count):
        self._dask.wait_for_workers(count, timeout=60)

    def open(self):
        self._table = self._store.open_release(self._prefix)["table"]

    def gather(self, rows):
        return self._table[rows]

    def mean(self):
        return self._table.to_dask().mean(axis=0, dtype=np.float64).compute()
