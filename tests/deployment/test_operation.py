import json
import logging
import os
import queue
import signal

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub
from tensorhold_server.process import logs
from tests.deployment import peers
from tests.servers import Server, eventually, free_port, scrape

Status = health_pb2.HealthCheckResponse


def watch_health(channel):
    statuses = (each.status for each in health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), 30))
    assert next(statuses) == Status.SERVING
    return statuses


def test_metrics_and_json_logs_tell_what_the_server_did(tmp_path):
    port = free_port()
    with Server("--metrics", port, "--data-dir", tmp_path, "--memory", "64M", "--log-format", "json") as server:
        local, remote = server.connect("local"), server.connect("grpc")
        remote.put("private name", np.ones(4 << 20, np.uint8))
        remote.get("private name")
        view = local.view("private name")
        local.put("private name", np.ones(1 << 20, np.uint8))
        with pytest.raises(th.NotFoundError):
            local.get("private absence")
        refusals = "tensorhold_calls_total", "UNAUTHENTICATED", "grpc", "Info"
        before = scrape(port).get(refusals, 0)  # a client may have called before the server had published its token
        with pytest.raises(th.AuthError):
            server.connect("grpc", token="wrong")

        found = scrape(port)
        assert found[refusals] == before + 1
        assert found["tensorhold_calls_total", "OK", "grpc", "CopyFromHost"] == 1
        assert found["tensorhold_calls_total", "NOT_FOUND", "local", "CopyToHost"] == 1
        assert found["tensorhold_call_seconds_count", "local", "CopyToHost"] == 2
        assert found["tensorhold_open_calls", "local", "CopyToHost"] == 0
        for direction in ("in", "out"):
            assert 4 << 20 < found["tensorhold_message_bytes_total", direction, "grpc"] < 5 << 20
        assert found["tensorhold_memory_limit_bytes", "cpu"] == 64 << 20
        assert found["tensorhold_memory_held_bytes", "cpu"] == 1 << 20
        assert found["tensorhold_memory_pinned_bytes", "cpu"] == view.nbytes
        assert found["tensorhold_save_lag_seconds",] == 0  # every write that has returned is on disk
        assert "private" not in str(found)
        assert server.stop() == 0
        events = {event["message"]: event for event in map(json.loads, server.log.splitlines())}
    assert events["serving"]["address"] == server.address
    assert events["using a device"]["quota"] == "64.0 MiB"
    assert events["stopping"]["reason"] == "SIGTERM"


def test_a_users_text_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"msg": "bad \x1b[2J\nERROR", "levelname": "INFO", "path": "a b\n"})
    assert logs._Text().format(record).endswith(r'INFO  bad \x1b[2J\nERROR path="a b\n"')


def test_a_stop_fails_health_at_once_finishes_open_calls_and_saves_whatever_signals_follow(tmp_path):
    patch = """
        import os, signal
        from tensorhold_server.persistence.directory import Directory

        def publish(*arguments, publish=Directory.publish):
            for number in (signal.SIGTERM, signal.SIGINT):
                os.kill(os.getpid(), number) if os.path.exists("{}") else None
            publish(*arguments)

        Directory.publish = publish
    """.format(armed := tmp_path / "armed")
    with peers.PatchedServer(patch, "--data-dir", tmp_path / "data") as server, peers.channel(server) as channel:
        stub, token, requests = TensorStoreServiceStub(channel), peers.bearer(server), queue.SimpleQueue()
        statuses, watch = watch_health(channel), stub.Watch(pb.WatchRequest(), 30, token)
        next(watch)
        requests.put(peers.declaration("x", 2, data=b"\1"))
        upload = stub.CopyFromHost.future(iter(requests.get, None), 30, token)
        with server.connect() as store:
            eventually(lambda: peers.pinned(store))
        armed.touch()
        server.process.send_signal(signal.SIGTERM)

        assert list(statuses) == [Status.NOT_SERVING]
        assert peers.health(channel) == "NOT_SERVING"
        assert watch.code() == stub.List.future(pb.ListRequest(), 30).code() == grpc.StatusCode.UNAVAILABLE
        requests.put(pb.CopyFromHostRequest(data=b"\2", commit=True))
        requests.put(None)
        assert upload.result().version
        assert server.process.wait(60) == 0
        armed.unlink()
        assert server.start().connect().get("x").tolist() == [1, 2]


def test_a_lost_device_fails_health_and_ends_the_server_without_a_checkpoint(tmp_path):
    patch = """
        from tensorhold_server.devices import base, cpu

        def reduce(*_):
            raise base.DeviceLostError("cpu failed: an illegal address")

        cpu.CpuDevice.reduce = reduce
    """
    with peers.PatchedServer(patch, "--data-dir", tmp_path) as server, peers.channel(server) as channel:
        statuses, store = watch_health(channel), server.connect(timeout=0.5)
        tensor = store.put("x", [1])
        with pytest.raises(th.UnavailableError):
            tensor.sum()
        assert list(statuses) == [Status.NOT_SERVING]
        assert server.process.wait(60) == 1
        assert "stopped, since cpu failed: an illegal address" in server.log
        assert not list(tmp_path.glob("*.safetensors"))  # so the restart has only the log
        assert server.start().connect().get("x").tolist() == [1]


def test_a_signal_that_another_thread_catches_stops_the_server():
    with Server() as server:
        threads = sorted(map(int, os.listdir(f"/proc/{server.process.pid}/task")))
        os.kill(threads[1], signal.SIGTERM)  # Linux hands it to the thread named
        assert server.process.wait(30) == 0
