"""Ray actors follow a trainer. Ray places the actors and carries their calls, and the weights travel beside it.

Run it on a node of a Ray cluster in which every node runs `tensorhold serve --cluster ...`. Each node receives the
weights once, however many actors it has, and they view them in shared memory.
"""

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorhold as th

PREFIX = "policy/"
STEPS = 5


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self) -> None:
        self.store = th.connect()  # the server on this actor's own node
        self.store.follow(PREFIX)
        self.weights = None

    def act(self, observation: np.ndarray, release: int) -> np.ndarray:
        """With the weights of that release, or of a later one."""
        while self.weights is None or self.weights.release < release:
            seen = 0 if self.weights is None else self.weights.version
            self.weights = self.store.view_many(PREFIX, newer_than=seen, timeout=60)
        return observation @ self.weights["dense.weight"]


def main() -> None:
    ray.init("auto")
    here = ray.get_runtime_context().get_node_id()  # a server cannot follow the prefix that it publishes
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not others:
        raise SystemExit("this Ray cluster has no other node for the actors")
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in others]
    actors = [Actor.options(scheduling_strategy=place).remote() for place in places]

    random = np.random.default_rng(0)
    weight = random.random((1024, 1024))
    with th.connect() as store:
        for _ in range(STEPS):
            weight[random.integers(len(weight), size=8)] += 0.01  # stands in for a step of training
            store.put_many({"dense.weight": weight}, prefix=PREFIX, replace=True)
            release = store.publish(PREFIX)
            observation = random.random(len(weight))
            for action in ray.get([actor.act.remote(observation, release.number) for actor in actors]):
                np.testing.assert_allclose(action, observation @ weight)
            print(f"the actors on {len(actors)} other nodes acted on release {release.number}")


if __name__ == "__main__":
    main()
