"""Info: the server's devices, memory and limits."""

from tensorhold._common import limits
from tensorhold._common.version import VERSION
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.registry import MAX_TENSORS
from tensorhold_server.store.watches import LOG_COMMITS

_COLLECTED_FOR_INFO = 256  # loans


def info(store: ServerState, call: Call, request: pb.InfoRequest) -> bytes:
    store.memory.collect_loans(_COLLECTED_FOR_INFO)
    stated = {name.lower(): value for name, value in vars(limits).items() if name.isupper()}
    return pb.InfoResponse(
        instance=store.instance,
        version=store.registry.version,
        tensors=sum(map(store.registry.count, call.visible(""))),
        devices=[
            pb.DeviceInfo(
                name=name,
                description=pool.device.description,
                gpu_uuid=pool.device.uuid if pool.lends else b"",
                **store.memory.usage(pool)._asdict(),
            )
            for name, pool in store.memory.pools.items()
        ],
        limits={**stated, "tensors": MAX_TENSORS, "watch_backlog": LOG_COMMITS},
        socket=store.socket,
        data_dir=str(store.settings.data_dir or ""),
        allow_kernels=store.settings.allow_kernels,
        data_port=store.data_port(request.ticket and call.gives_tickets, call.token) if store.data_port else None,
        server_version=VERSION,
        token=call.token.describe() if call.token else None,
    ).SerializeToString()
