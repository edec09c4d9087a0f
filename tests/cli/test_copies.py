"""`copy` and `rename`."""


def test_they_take_a_tensor_or_a_prefix_with_or_without_its_slash(cli, local_store):
    local_store.put_many({"m/w": 1, "m/b": 2, "m2/w": 3})
    assert cli("copy", "m", "m@1").startswith("Copied 'm/' to 'm@1/', at version ")
    assert cli("rename", "m/b", "m/bias").startswith("Renamed 'm/b' to 'm/bias'")
    assert list(local_store) == ["m/bias", "m/w", "m2/w", "m@1/b", "m@1/w"]
    version = cli.json("rename", "m@1/", "m/", "--replace")["version"]
    assert (list(local_store), local_store["m/b"].version) == (["m/b", "m/w", "m2/w"], version)


def test_a_mistake_changes_nothing(cli, local_store):
    version = local_store.put_many({"m/w": 1, "n/w": 2})
    assert "'none/'" in cli("copy", "none/", "m/", "--replace", code=3)
    assert "'none'" in cli("rename", "none", "m/", code=3)
    assert "one tensor" in cli("copy", "m/w", "n/", code=2)
    assert "required not to exist" in cli("copy", "m/", "n/", "--if-version", 0, code=6)
    assert local_store.info().version == version


def test_the_help_of_copy_and_cp_each_point_to_the_other(make_cli):
    for command, other in (("copy", "`cp`"), ("cp", "`copy`")):
        assert other in make_cli()(command, "--help")
