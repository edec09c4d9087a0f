"""Named tensors in GPU or host memory, worked on where they lie and lent without a copy.

with tensorhold.embedded() as store:
    frames = store.put("frames", batch, layout="NHWC")
    frames.reorder("NCHW", dtype="float32", scale=1 / 255).mean(axis="NHW")
"""

from tensorhold._embedded import embedded
from tensorhold._kernels import Event, In, InOut, Kernel, Local, Out
from tensorhold._records import Commit, DeviceInfo, ServerInfo, Snapshot, Stats, TensorInfo
from tensorhold._shared.errors import (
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
from tensorhold._store import Store, connect
from tensorhold._tensor import Tensor
from tensorhold._watch import Watch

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
