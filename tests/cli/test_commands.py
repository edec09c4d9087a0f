import json
import resource

import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.numpy import load_file

from tensorhold._cli import spellings

FRAMES = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), "u1")
HOSTILE = "[red]:smile:\x1b]0;title\x07\x9b\u202e\nx"


def test_ls_has_a_row_a_tensor_with_human_sizes(cli, local_store):
    assert cli("ls") == "The store is empty.\n"
    version = local_store.create("m/" + "long" * 40, (512, 3), layout="NC4c").version
    local_store.put("other", 1)
    _, row, total = cli("ls", "m/").splitlines()
    assert row.split()[:8] == ["m/" + "long" * 40, "512x3", "float32", "NC4c", "8.0", "KiB", "cpu", str(version)]
    assert total == "1 tensor, 8.0 KiB"
    assert [(info["shape"], info["dtype"]) for info in cli.json("ls")] == [([512, 3], "float32"), ([], "int64")]


def test_put_resizes_and_crops_a_folder_of_images(cli, local_store, tmp_path):
    for name, size in ("wide", (9, 4)), ("tall", (5, 8)):
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    cli("put", tmp_path, "--name", "x", "--resize", "6", "--crop", "4x5")
    assert (local_store["x"].shape, local_store.get("x.files").tolist()) == ((2, 4, 5, 3), ["tall.png", "wide.png"])


def test_names_and_metadata_stay_text(cli, local_store):
    before = local_store.put("start", 0).version
    local_store.put(HOSTILE, [HOSTILE], metadata={HOSTILE: HOSTILE})
    for printed in (
        cli("ls"),
        cli("show", HOSTILE),
        cli("get", HOSTILE),
        cli("get", HOSTILE, "x.npy"),
        cli("reshape", HOSTILE, "1x1"),
        cli("watch", "--since", before, "-n", 1),
        cli("get", "start", f"{HOSTILE}/x.npy", code=3),
    ):
        assert repr(HOSTILE)[1:-1] in printed
        assert printed.replace("\n", "").isprintable()
    assert cli.json("ls")[0]["metadata"] == {HOSTILE: HOSTILE}


def test_put_and_get_move_files(cli, local_store):
    np.save("frames.npy", FRAMES)
    options = ["--layout", "nhwc", "--store-as", "nc4hw4", "--dtype", "int16", "--metadata", "a=b=c"]
    done = cli.json("put", "frames.npy", "--prefix", "in/", "--name", "x", *options)
    stored = local_store["in/x"]
    assert done == {"names": ["in/x"], "nbytes": FRAMES.nbytes, "version": stored.version}
    assert (stored.layout, stored.dtype, stored.metadata) == ("NCHW4c", np.int16, {"a": "b=c"})
    assert cli("get", "in/", "out.safetensors") == "Saved in/x (240 B) to out.safetensors\n"
    np.testing.assert_array_equal(load_file("out.safetensors")["x"], FRAMES.transpose(0, 3, 1, 2))
    assert cli.json("get", "in/x", "--index", "1, :, -1, ::2") == FRAMES[1, -1, ::2].T.tolist()


@pytest.mark.parametrize("text", ["2x3x4", "2,3,4", "2 X 3 X 4", "(2, 3, 4,)", "[2 3 4]", "2×3×4", "-1x3x4", "2,-1,4"])
def test_a_shape_is_read_as_people_type_it(cli, local_store, text):
    local_store.create("x", 24)
    assert cli("reshape", "x", text).startswith("x is float32 2x3x4 on cpu")
    assert local_store["x"].shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (spellings.parse_shape, "2x"),
        (spellings.parse_shape, "2.5"),
        (spellings.parse_axes, "0,,1"),
        (spellings.parse_numbers, "1/0"),
        (spellings.parse_index, "1:2:3:4"),
    ],
)
def test_a_spelling_that_is_not_understood_gets_an_example(parse, text):
    with pytest.raises(ValueError, match="write it like"):
        parse(text)


def test_operations_work_in_place_unless_given_another_name(cli, local_store):
    local_store.put("x", FRAMES, layout="NHWC")
    cli("reorder", "x", "nchw", "--dtype", "float32", "--scale", "1/2,1 / 4,1", "--bias", "-1", "--into", "y")
    expected = FRAMES * [0.5, 0.25, 1] - 1
    np.testing.assert_array_equal(local_store.get("y", layout="NHWC"), expected)
    assert cli.json("reduce", "y", "mean", "--axis", "nhw") == pytest.approx(expected.mean((0, 1, 2)))
    assert cli("reduce", "x", "MAX") == f"{FRAMES.max()}\n"
    assert cli.json("reduce", "x", "sum", "--axis", "-1", "--keepdims", "--into", "z")["shape"] == [2, 4, 5, 1]
    cli("reorder", "x", "--index", "0,1:,:,::-1", "--dtype", "f8", "--mean", "1,2,3", "--std", "1/2", "--into", "z")
    assert (local_store.get("z") == (local_store.get("x")[0, 1:, :, ::-1] - np.arange(1.0, 4)) * 2).all()
    assert cli.json("reorder", "x", "--axes", "3,2,1,0")["layout"] == local_store["x"].layout == "CWHN"
    assert cli.json("reshape", "x", "7", "--resize")["shape"] == [7]


def test_json_is_strict_for_every_value(cli, local_store):
    local_store.put("x", [np.nan, np.inf, -np.inf, 1], dtype="bfloat16")
    local_store.put_many({"complex": [complex(np.nan, 2)], "bytes": [b"\xff"], "big": np.uint64(2**64 - 1)})
    assert cli.json("get", "x") == ["NaN", "Infinity", "-Infinity", 1]
    assert cli.json("reduce", "x", "sum") == "NaN"
    assert cli.json("reduce", "x", "stats") == {"min": 1, "max": 1, "mean": 1, "std": 0, "nans": 1, "infs": 2}
    assert [cli.json("get", name) for name in ("complex", "bytes", "big")] == [[["NaN", 2]], ["ÿ"], 2**64 - 1]


def test_rm_deletes_all_of_its_names_or_none(cli, local_store):
    local_store.put_many(dict.fromkeys(["a", "m/x", "m/y", "more"], 0))
    assert "'typo'" in cli("rm", "a", "typo", code=3)
    assert "add -r" in cli("rm", "a", "m", code=2)
    assert len(local_store) == 4
    assert cli("rm", "-rf", "a", "m", "typo") == "Deleted 3 tensors.\n"
    assert list(local_store) == ["more"]


def test_watch_prints_each_commit(cli, local_store):
    first = local_store.put("m/a", 0).version
    local_store.put("elsewhere", 0)
    version = local_store.rename("m/a", "m/b").version
    assert cli("watch", "m/", "--since", first, "-n", 1) == f"{version}  changed  m/b\n{version}  deleted  m/a\n"
    lines = cli("watch", "m/", "--since", first - 1, "-n", 2, "--json").splitlines()
    assert [json.loads(line)["changed"] for line in lines] == [["m/a"], ["m/b"]]


def test_info_reports_the_memory_in_use(cli, local_store):
    local_store.create("x", 3 << 20, "uint8")
    assert cli.json("info")["devices"]["cpu"]["held"] == 3 << 20
    assert "3.0 MiB" in cli("info")


def test_each_kind_of_failure_has_one_line_and_its_exit_code(cli, local_store):
    local_store.create("x", 2 << 20)
    assert "no data directory" in cli("flush", code=1)
    assert "not a shape" in cli("reshape", "x", "big", code=2)
    assert "too many to print" in cli("get", "x", code=2)
    assert "'y'" in cli("show", "y", code=3)
    assert cli("put", "absent.npy", code=3) == "tensorhold: absent.npy: No such file or directory"
    assert "tensorhold serve" in cli("ls", "--address", "./absent.sock", code=4)
    assert "token" in cli("ls", "--transport", "grpc", "--token", "wrong", code=5)
    assert "version" in cli("reshape", "x", "2x-1", "--if-version", 1, code=6)
    assert "needs" in cli("reshape", "x", 1 << 50, "--resize", code=7)


def test_a_tilde_that_names_no_user_is_part_of_a_files_name(cli, local_store, tmp_path):
    local_store.put("frames", FRAMES)
    cli("get", "frames", "~draft.npy")
    cli("show", "frames", "--png", "~draft.png")
    assert cli.json("put", "~draft.npy")["names"] == ["~draft"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["~draft.npy", "~draft.png"]


def test_a_prefix_that_is_not_text_is_a_mistake(cli):
    assert "surrogates" in cli("get", "\udcff/", "x.npy", code=2)


def test_put_takes_more_files_than_the_shell_lets_it_open(cli, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = psutil.Process().num_fds() + 30
    for path in (paths := [tmp_path / f"{number}.npy" for number in range(count)]):
        np.save(path, [1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, usual[1]))
    try:
        assert len(cli.json("put", *paths)["names"]) == count
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
