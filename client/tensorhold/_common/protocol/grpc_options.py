"""gRPC settings that both ends must agree on, or that speed up both."""

KEEPALIVE_MS = 20_000

GRPC_OPTIONS: list[tuple[str, int]] = [
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 1 << 16),
    # A fixed window bounds what a slow receiver buffers. gRPC's own probing lets that grow past 100 MiB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    # Pings find a peer that vanished during a call, however quiet the call is.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_channelz", 0),
]
