"""Ray's object store: an actor on each host gets one object, or gets its chunks from the host before it."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from benchmarks.cluster.broadcast import NBYTES, Rank, digest
from benchmarks.data import Array, prime
from benchmarks.timing import WrongResult
from tests.cluster.ray_nodes import use_own_address

_CHUNKS = 50


@ray.remote
class _Receiver:
    def __init__(self) -> None:
        self._chunks: list[Array] = []

    def keep(self, chunk: Array) -> None:
        self._chunks.append(chunk)

    def relay(self, chunk: Array) -> Array:
        """What it returns is a new object on this host, so the next host cannot fetch it from the source."""
        self._chunks.append(chunk)
        return chunk

    def take_digest(self) -> str:
        chunks, self._chunks = self._chunks, []
        return digest(chunks)


class RayDriver(Rank):
    """It runs on the first host, and drives the others itself."""

    def __init__(self, ips: Sequence[str]) -> None:
        super().__init__(0, ips)
        use_own_address()
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
        nodes = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes()}
        places = [NodeAffinitySchedulingStrategy(nodes[ip], soft=False) for ip in ips[1:]]
        self._receivers: list[Any] = [_Receiver.options(scheduling_strategy=place).remote() for place in places]
        self._digests()

    def seconds(self, chained: bool) -> float:
        self.change(1)
        prime((len(self.ips) + 2) * NBYTES)
        start = time.monotonic()
        self.transfer(chained)
        seconds = time.monotonic() - start
        if set(self._digests()) != {self.digest()}:
            raise WrongResult("Ray's receivers have other weights")
        return seconds

    def transfer(self, chained: bool) -> None:
        if not chained:
            whole = ray.put(self.weights)
            ray.get([receiver.keep.remote(whole) for receiver in self._receivers])
            return
        ends = []
        for chunk in np.split(self.weights, _CHUNKS):
            reference = ray.put(chunk)
            for receiver in self._receivers[:-1]:
                reference = receiver.relay.remote(reference)
            ends.append(self._receivers[-1].keep.remote(reference))
        ray.get(ends)

    def _digests(self) -> list[str]:
        return ray.get([receiver.take_digest.remote() for receiver in self._receivers])
