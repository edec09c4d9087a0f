"""torch.distributed's gloo: its `broadcast`, and a chain written by hand from its sends and receives."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from benchmarks.cluster.broadcast import Rank

_CHUNK_BYTES = 1 << 20


class Gloo(Rank):
    def __init__(self, rank: int, ips: Sequence[str]) -> None:
        super().__init__(rank, ips)
        dist.init_process_group("gloo", f"tcp://{ips[0]}:29500", world_size=len(ips), rank=rank)
        self._bytes = torch.from_numpy(self.weights).view(torch.uint8)

    def transfer(self, chained: bool) -> None:
        if not chained:
            dist.broadcast(self._bytes, 0)
            return
        chunks = self._bytes.split(_CHUNK_BYTES)
        receives = [dist.irecv(chunk, self.rank - 1, tag=tag) for tag, chunk in enumerate(chunks) if self.rank]
        sends = []
        for tag, chunk in enumerate(chunks):
            if receives:
                receives[tag].wait()
            if self.rank + 1 < len(self.ips):
                sends.append(dist.isend(chunk, self.rank + 1, tag=tag))
        for send in sends:
            send.wait()
