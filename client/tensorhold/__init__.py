"""Named tensors in GPU or host memory, worked on where they lie and lent without a copy.

with tensorhold.embedded() as store:
    frames = store.put("frames", batch, layout="NHWC")
    frames.reorder("NCHW", dtype="float32", scale=1 / 255).mean(axis="NHW")
"""

from tensorhold._api.embedded import embedded
from tensorhold._api.store import Store, connect
from tensorhold._api.tensor import Tensor
from tensorhold._api.watch import Watch
from tensorhold._calls.results import Commit, DeviceInfo, ServerInfo, Snapshot, Stats, TensorInfo
from tensorhold._common.errors import (
    AlreadyExistsError,
    AuthError,
    DeadlineError,
    FailedPreconditionError,
    InvalidArgumentError,
    KernelError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    TensorholdError,
    UnavailableError,
    VersionConflictError,
)
from tensorhold._user_kernels import Event, In, InOut, Kernel, Local, Out

__all__ = [
    "AlreadyExistsError",
    "AuthError",
    "Commit",
    "DeadlineError",
    "DeviceInfo",
    "Event",
    "FailedPreconditionError",
    "In",
    "InOut",
    "InvalidArgumentError",
    "Kernel",
    "KernelError",
    "Local",
    "NotFoundError",
    "Out",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ServerInfo",
    "Snapshot",
    "Stats",
    "Store",
    "Tensor",
    "TensorInfo",
    "TensorholdError",
    "UnavailableError",
    "VersionConflictError",
    "Watch",
    "connect",
    "embedded",
]
