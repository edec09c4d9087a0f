import os


def test_du_and_holders_find_the_memory_that_ls_does_not(cli, local_store, settled):
    settled(local_store)
    assert cli("du") == "The store is empty.\n"
    assert cli("holders").startswith("Nothing keeps")
    view = local_store.create("m/old\x1b", 2 << 20, "uint8").view()
    local_store.create("m/new", 1 << 20, "uint8", ttl=600)
    local_store.delete("m/old\x1b")
    _, pinned, named, total = cli("du").splitlines()
    assert pinned.startswith("(old values")
    assert named.split() == ["m/", "1.0", "MiB", "-", "1", "cpu"]
    assert total.startswith("3.0 MiB of ")
    assert [entry["name"] for entry in cli.json("du", "--depth", 2)] == ["", "m/new"]
    _, row, total = cli("holders").splitlines()
    assert {str(os.getpid()), "view", "m/old\\x1b"} < set(row.split())
    assert total == "2.0 MiB in all"
    assert cli.json("holders")[0]["nbytes"] == view.nbytes
    assert cli("ls").splitlines()[1].endswith("10 min left")
    assert "10 min left" in cli("show", "m/new")
