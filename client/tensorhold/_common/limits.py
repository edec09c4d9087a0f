"""The limits that every server has. `Store.info()` reports them."""

NAME_BYTES = 1024
RANK = 32
BLOCK = 256
TEXT_LENGTH = 65536
METADATA_BYTES = 16 << 10
BATCH_TENSORS = 200_000
RELEASE_PARTS = 4096
INDEX_ROWS = 4 << 20
MESSAGE_BYTES = 40 << 20
GRPC_CALLS = 4096  # open at once
LOCAL_CONNECTIONS = 4096  # each carries one call at a time
TCP_CONNECTIONS = 4096  # to the data port, likewise
KERNEL_SOURCE_BYTES = 1 << 20
