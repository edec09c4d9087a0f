"""The part of a Store that loads and saves files."""

import os
from collections.abc import Iterable
from typing import Any

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._drivers.methods import operation


class FileOperations(StoreBase[TensorType]):
    @operation
    async def load(
        self,
        /,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        prefix: str = "",
        name: str | None = None,
        **options: Any,
    ) -> list[str]:
        """Stream a file, a folder or a list of them into the store in one commit. Returns the tensors' names.

        It reads .safetensors (or a sharded one's index), .npy, .npz, .binaryproto and images; a folder is its
        checkpoint, or its images as one NHWC batch. A lone tensor is named `name`, or else after its file.
        The options are those of `put_many`; `variant`, such as "fp16", which chooses among a folder's checkpoints;
        `resize` and `crop`, for images; `file_names=False`, not to store a batch's NAME.files beside it;
        and `progress`, which is called with the bytes done and in all.
        """
        from tensorhold._files.loading import load

        return (await load(self._connection, path, prefix=prefix, name=name, **options)).names

    @operation
    async def save(
        self, /, path: str | os.PathLike[str], *, prefix: str = "", name: str | None = None, **options: Any
    ) -> int:
        """Write the tensors under a prefix, or the one `name`, as they were at one moment. Returns that version.

        The suffix is .safetensors, .safetensors.index.json (in shards of `max_shard_size`), .npy, .npz or
        .binaryproto. The file appears whole or not at all. It also takes `dtype`, `if_version` and `progress`.
        """
        from tensorhold._files.saving import save

        return (await save(self._connection, path, prefix=prefix, name=name, **options)).version
