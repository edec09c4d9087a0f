"""What a server with no cluster does, and the options that join one."""

import numpy as np
import pytest

import tensorhold as th
from tensorhold_server.settings import EtcdUrl, parse_settings
from tests import needs
from tests.servers import Server


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.publish("a/"),
        lambda store: store.publish_part("a/", {"u": np.ones(2)}, tag="t", part=0, parts=1),
        lambda store: store.unpublish("a/"),
        lambda store: store.follow("a/"),
        lambda store: store.unfollow("a/"),
        lambda store: store.open_release("a/"),
        lambda store: store.cluster(),
    ],
)
def test_each_call_says_that_there_is_no_cluster(host_store, call):
    host_store.put("a/t", 1)
    with pytest.raises(th.FailedPreconditionError, match="start it with --cluster"):
        call(host_store)
    assert list(host_store) == ["a/t"]


def test_nothing_of_the_cluster_is_imported():
    with Server(env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert "tensorhold_server.service" in server.log
        assert "tensorhold_server.cluster" not in server.log
        assert "aetcd" not in server.log


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("etcd://e1", EtcdUrl(("e1:2379",), "default", "", False)),
        (" ETCD://e1:1, e2:2,[::1]/prod/ ", EtcdUrl(("e1:1", "e2:2", "[::1]:2379"), "prod", "", False)),
        ("etcds://e1/", EtcdUrl(("e1:2379",), "default", "", True)),
    ],
)
def test_etcds_address_is_read_as_people_write_it(text, url):
    needs.module("aetcd")
    assert parse_settings({"cluster": text, "token": "t"}, str, saves=False).cluster == url


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "http://e1:2379", "token": "t"}, "is not etcd://HOST:PORT"),
        ({"cluster": "etcd://e1,,e2", "token": "t"}, "is not etcd://HOST:PORT"),
        ({"cluster": "etcd://e1"}, "share one token"),
        ({"cluster": "etcd://root:hunter2@e1", "token": "t"}, "^(?!.*hunter2).*TENSORHOLD_ETCD_PASSWORD"),
        ({"cluster": "etcd://root@e1", "token": "t"}, "go together"),
        ({"cluster": "etcd://e1", "token": "t", "etcd_ca": "ca.pem"}, "must start with etcds://"),
        ({"cluster": "etcd://e1", "token": "t", "follow": "policy"}, "ends in '/'"),
        ({"follow": "policy/"}, "follow needs cluster"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(th.InvalidArgumentError, match=words):
        parse_settings(options, str, saves=False)
