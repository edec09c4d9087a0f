"""The blocking client's releases."""

from typing import Self

from tensorhold._api.releases import OpenReleaseOperations, ReleaseOperations, ShardedTensor
from tensorhold._drivers.methods import Blocking


class Release(ReleaseOperations, Blocking):
    """What has been published: its `prefix` and its `number`. That is None while a tag still lacks parts."""


class OpenRelease(OpenReleaseOperations[ShardedTensor], Blocking):
    """One release's tensors, by name without the prefix. It has `prefix`, `number` and `tag`. Use it in a `with`."""

    _tensor_type = ShardedTensor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
