import os

import tensorhold as th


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


def test_du_of_a_part_says_what_the_whole_store_uses(cli, local_store, settled):
    settled(local_store)
    local_store.create("m/a", 1 << 20, "uint8")
    local_store.create("other", 2 << 20, "uint8")
    for options in (["m/"], ["--token", local_store.create_token("du", prefixes="m/")]):
        assert cli("du", *options).splitlines()[-1].startswith("1.0 MiB here. The whole store uses 3.0 MiB of ")
    local_store.revoke_token("du")


def test_only_a_server_that_saves_calls_a_tensor_persistent(make_cli, local_store, tmp_path):
    with th.embedded(device="cpu", data_dir=tmp_path / "data") as saving:
        for store, lifetime in ((local_store, "until restart"), (saving, "persistent")):
            tensor, cli = store.put("x", [1]), make_cli(address=store.address)
            for text in (cli("ls"), cli("show", "x"), store._repr_html_(), tensor._repr_html_()):
                assert lifetime in text
