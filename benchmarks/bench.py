"""What rows are measured with: the run's options, and the servers, each started when a row first asks."""

import importlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

import psutil

import tensorhold as th
from benchmarks.peers import Client, Transport
from benchmarks.peers.ours import Ours
from benchmarks.processes import servers
from benchmarks.rows import OURS, Figures, Outcome, Row, Skip
from benchmarks.timing import Effort, Side, race

T = TypeVar("T")


class Bench:
    def __init__(self, *, quick: bool, seed: int, scratch: Path) -> None:
        self.quick, self.seed, self._scratch = quick, seed, scratch
        self.effort = Effort(3, 0.15) if quick else Effort(5, 0.4)
        self._servers, self._row = ExitStack(), ExitStack()
        self._stores: dict[str, th.Store] = {}
        self._peers: dict[tuple[str, Transport], dict[str, Client]] = {}
        self._notes: list[str] = []

    def measure(self, row: Row) -> Outcome:
        outcome = Outcome(row)
        self._notes = outcome.notes
        try:
            with self._row:
                outcome.figures = row.measure()
        except Skip as reason:
            outcome.skipped = str(reason)
        except Exception as error:
            outcome.failed = f"{type(error).__name__}: {error}"
            self.stop_servers()  # they may be what broke
        return outcome

    def stop_servers(self) -> None:
        self._stores.clear()
        self._peers.clear()
        self._servers.close()

    def race(self, sides: Mapping[str, Side], *, pooled: Collection[str] = (), rounds: int | None = None) -> Figures:
        """`rounds` is for a row whose every call takes much memory or time."""
        return race(sides, Effort(rounds, 0) if rounds else self.effort, self.note, pooled)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def optional(self, module: str) -> ModuleType | None:
        try:
            return importlib.import_module(module)
        except ImportError as error:
            self.note(f"left out a peer: {error}")
            return None

    def for_row(self, manager: AbstractContextManager[T]) -> T:
        """Enter it until the row ends."""
        return self._row.enter_context(manager)

    def after_row(self, action: Callable[[], object]) -> None:
        self._row.callback(action)

    def folder(self) -> Path:
        """An empty one on disk, until the row ends."""
        path = Path(tempfile.mkdtemp(dir=self._scratch))
        self._row.callback(shutil.rmtree, path)
        return path

    def store(self, transport: Transport = "local", device: str = "cpu", **options: Any) -> th.Store:
        """A store that is emptied when the row ends."""
        key = repr((transport, device, options))
        if key not in self._stores:
            self._stores[key] = self._servers.enter_context(th.embedded(transport=transport, device=device, **options))
        self._row.callback(Ours(self._stores[key]).clear)
        return self._stores[key]

    def new_server(self, transport: Transport = "local") -> tuple[th.Store, psutil.Process]:
        """One that no other row has used, and its process, until the row ends."""
        others = servers()
        store = self.for_row(th.embedded(transport=transport, device="cpu"))
        return store, next(process for process in servers() if process not in others)

    def fresh_install(self) -> th.Store:
        """A server with an empty cache of kernels, until the row ends."""
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder())):
            return self.for_row(th.embedded(device="cpu"))

    def clients(self, transport: Transport, *peers: str) -> dict[str, Client]:
        """Ours, and each setting of these modules of `benchmarks.peers`. All are emptied when the row ends."""
        clients: dict[str, Client] = {}
        for peer in peers:
            try:
                if (peer, transport) not in self._peers:
                    module = importlib.import_module(f"benchmarks.peers.{peer}")
                    self._peers[peer, transport] = self._servers.enter_context(module.started(transport))
                clients |= self._peers[peer, transport]
            except (ImportError, Skip) as reason:
                self.note(f"left out {peer}: {reason}")
        for client in clients.values():
            self._row.callback(client.clear)
        return {OURS: Ours(self.store(transport)), **clients}
