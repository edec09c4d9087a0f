"""What becomes of a release when a host's memory goes bad."""

from pathlib import Path

import pytest

from tests.cluster.fleet import follows_of
from tests.cluster.releases import PREFIX, assert_gets, assert_holds, follow, publish, small, weights
from tests.servers import eventually

pytestmark = pytest.mark.cluster


def mappings(pid):
    """The start, end, offset in its file, and file of each."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        addresses, _, offset, device, inode, *_ = line.split()
        yield *(int(address, 16) for address in addresses.split("-")), int(offset, 16), (device, inode)


def flip_a_bit(server, store, name):
    """In the server's own memory. A view tells where in which shared file the tensor lies."""
    view = store[name].view(copy=False)
    address, before = view.ctypes.data, int(view[0])
    place, file = next((address - a + offset, file) for a, b, offset, file in mappings("self") if a <= address < b)
    theirs = (
        a + place - at for a, b, at, each in mappings(server.process.pid) if each == file and 0 <= place - at < b - a
    )
    with open(f"/proc/{server.process.pid}/mem", "r+b", buffering=0) as memory:
        memory.seek(next(theirs))
        memory.write(bytes([before & 0xFF ^ 1]))
    assert view[0] == before ^ 1


def test_a_delta_on_a_bad_base_is_fetched_again_whole_and_harms_nobody_behind(fleet):
    publisher, *followers = fleet.stores
    follow(*followers)
    publish(publisher, tensors := weights(1, 4 << 20)).wait(timeout=30)
    for server, store in list(zip(fleet.servers, fleet.stores, strict=True))[1:3]:
        flip_a_bit(server, store, f"{PREFIX}layer0")
    tensors["layer0"][1::1000] += 1
    release = publish(publisher, tensors)
    for store in followers:
        assert_gets(store, release, tensors)
    # The later of the two in the chain may be sent the tensor whole, once the earlier has found its fault.
    assert any("wrong hash" in server.log for server in fleet.servers[1:3])


def test_a_follower_that_is_sent_wrong_bytes_keeps_its_old_release_and_shows_it(fleet):
    publisher, follower = fleet.stores[:2]
    follow(follower)
    old = publish(publisher, small(1))
    old.wait(timeout=30)
    fleet.servers[1].freeze()
    publish(publisher, weights(2, 4 << 20))
    flip_a_bit(fleet.servers[0], publisher, f"{PREFIX}layer1")
    fleet.servers[1].thaw()
    assert "hash of 'layer1'" in eventually(lambda: follows_of(publisher, fleet.servers[1])[0].error)
    assert_holds(follower, old, small(1))
    assert_gets(follower, publish(publisher, small(3)), small(3))


def test_a_follower_finds_the_good_copy_among_bad_ones(fleet):
    publisher, *keepers, late = fleet.stores
    follow(*keepers)
    release = publish(publisher, tensors := weights(1, 2 << 20))
    release.wait(timeout=30)
    for server, store in zip(fleet.servers[1:], keepers, strict=False):
        flip_a_bit(server, store, f"{PREFIX}layer0")
    follow(late)
    assert_gets(late, release, tensors)
