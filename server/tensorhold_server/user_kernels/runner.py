"""What a worker needs of a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorhold_server.user_kernels.job import Definition, Job


class Fault(Exception):
    """The device failed under a kernel, and this process cannot use it again."""


class Built(NamedTuple):
    function: Any
    lists: list[int]  # the positions of the parameters that are arrays of pointers


class Runner(ABC):
    @abstractmethod
    def build(self, definition: Definition) -> Built:
        """Compile it, and check its signature."""

    @abstractmethod
    def run(self, built: Built, job: Job, fds: Sequence[int]) -> float:
        """Map the regions, run to the end, and unmap those that are lent. Returns the kernel's own time."""
