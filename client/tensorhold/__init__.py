"""Named tensors in GPU or host memory, worked on where they lie and lent without a copy.

with tensorhold.embedded() as store:
    frames = store.put("frames", batch, layout="NHWC")
    frames.reorder("NCHW", dtype="float32", scale=1 / 255).mean(axis="NHW")
"""

from importlib import import_module
from typing import TYPE_CHECKING

# NumPy comes first, since Python 3.11 takes a quarter longer over it at the end of a deep chain of imports.
import numpy as _numpy  # noqa: F401

from tensorhold._api.blocking.kernel import Event, Kernel
from tensorhold._api.blocking.releases import OpenRelease, Release
from tensorhold._api.blocking.store import Store, Watch, connect, embedded
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._api.releases import ShardedTensor
from tensorhold._api.store.memory import Holder, Usage
from tensorhold._calls.cluster_results import ClusterInfo, FollowInfo, HostInfo, PartInfo, ReleaseInfo, UnfinishedTag
from tensorhold._calls.parts import Shard
from tensorhold._calls.results import Commit, DeviceInfo, ServerInfo, Snapshot, Stats, TensorInfo, TokenInfo
from tensorhold._common.errors import (
    AlreadyExistsError,
    AuthError,
    DeadlineError,
    DiskFullError,
    FailedPreconditionError,
    ForbiddenError,
    InvalidArgumentError,
    KernelError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    TensorholdError,
    UnavailableError,
    VersionConflictError,
)
from tensorhold._common.version import VERSION
from tensorhold._user_kernels.signature import In, InOut, Local, Out

if TYPE_CHECKING:
    from tensorhold import aio as aio
    from tensorhold import torch as torch
else:

    def __getattr__(name):
        """`aio` and `torch` are imported when they are first used, since asyncio and PyTorch are slow to import."""
        if name not in ("aio", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"tensorhold.{name}")


__version__ = VERSION

__all__ = [
    "AlreadyExistsError",
    "AuthError",
    "ClusterInfo",
    "Commit",
    "DeadlineError",
    "DeviceInfo",
    "DiskFullError",
    "Event",
    "FailedPreconditionError",
    "FollowInfo",
    "ForbiddenError",
    "Holder",
    "HostInfo",
    "In",
    "InOut",
    "InvalidArgumentError",
    "Kernel",
    "KernelError",
    "Local",
    "NotFoundError",
    "OpenRelease",
    "Out",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PartInfo",
    "Release",
    "ReleaseInfo",
    "ServerInfo",
    "Shard",
    "ShardedTensor",
    "Snapshot",
    "Stats",
    "Store",
    "Tensor",
    "TensorInfo",
    "TensorholdError",
    "TokenInfo",
    "UnavailableError",
    "UnfinishedTag",
    "Usage",
    "VersionConflictError",
    "Watch",
    "connect",
    "embedded",
]
