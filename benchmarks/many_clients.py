"""Many clients at once, each a process of its own."""

from multiprocessing.connection import Connection

from benchmarks.bench import Bench
from benchmarks.data import KIB, noise, same
from benchmarks.peers import Client
from benchmarks.processes import talking_to
from benchmarks.timing import Side

CALLS = 50  # puts, and as many gets, by each client


def many_clients(bench: Bench, client: Client, count: int) -> Side:
    """From the signal to start until the last client has put and got its tensors of 1 KiB."""
    pipes = [bench.for_row(talking_to(_work, client, f"{i} of {count}")) for i in range(count)]

    def ask_all(_: object = None) -> bool:
        for pipe in pipes:
            pipe.send(None)
        answers = [pipe.recv() for pipe in pipes]
        return all(answers)

    return Side(ask_all, ask_all)


def _work(pipe: Connection, client: Client, name: str) -> None:
    """It answers one question by working, and the next with whether the results were right."""
    arrays = list(noise((CALLS, KIB)))
    while True:
        pipe.recv()
        results = []
        for array in arrays:
            client.put(name, array)
            results.append(client.get(name))
        pipe.send(True)
        pipe.recv()
        pipe.send(all(map(same, results, arrays)))
