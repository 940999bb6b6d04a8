"""ONNX files: external data, damage, what is unsupported, and the commands."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import assert_close, parse, random
from systems import HAS_SYMLINKS, needs_limits, needs_symlinks, not_on_windows

import brograph as bg
from brograph.cli import main
from brograph.onnx import load

ROOT = Path(__file__).parents[2]
WEIGHT, X = random(20, 30), random(2, 20)


def product():
    return parse("g (float[n, 20] x) => (float[n, 30] logits) { logits = MatMul(x, w) }", w=WEIGHT)


def save_external(folder, **entries):
    proto = product()
    [weight] = proto.graph.initializer
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(b"\0" * 4 + weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", "offset": "4", **entries}.items():
        weight.external_data.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def save_table(folder, seed=0, rows=4096):
    """A model that reads rows of a table in `table.bin`, which is large enough to be mapped."""
    table = random(rows, 16, seed=seed)
    proto = parse("g (int64[n] ids) => (float[n, 16] y) { y = Gather(table, ids) }", table=table)
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="table.bin")
    return folder / "model.onnx", table


def test_external_data_is_mapped(tmp_path):
    path, table = save_table(tmp_path)
    model = load(path)
    assert sys.platform != "linux" or str(tmp_path / "table.bin") in Path("/proc/self/maps").read_text()
    assert_close(model([3, 4000]), [table[[3, 4000]]])


@pytest.mark.parametrize("rows", [4096, 64])
@pytest.mark.parametrize("compiled", [False, True])
@not_on_windows("refuses to write into a mapped file")
def test_external_data_that_is_written_into_raises(tmp_path, rows, compiled):
    (path, table), _ = save_table(tmp_path), save_table(tmp_path / "other", 1, rows)
    model = load(path).compile() if compiled else load(path)
    assert_close(model(ids := np.array([3, 4000])), [table[ids]])
    shutil.copyfile(tmp_path / "other" / "table.bin", tmp_path / "table.bin")
    for each in (ids, ids[1:]):
        with pytest.raises(bg.FormatError, match=r"table\.bin: was written into"):
            model(each)[0].numpy()


def test_small_external_data_outlives_its_file(tmp_path):
    model = load(save_external(tmp_path))
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_close(model(X), [X @ WEIGHT])


@pytest.mark.parametrize("length", [100, 2**14])
@needs_limits
def test_there_may_be_more_external_files_than_descriptors(tmp_path, length):
    parts = {f"w{number}": np.full(length, number, np.float32) for number in range(1100)}
    proto = parse(f"g (float[1] x) => (float[{length}] y) {{ y = Sum(x, {', '.join(parts)}) }}", **parts)
    onnx.save(
        proto, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
        "import brograph as bg, brograph.onnx\n"
        "with bg.options(eager=True): print(brograph.onnx.load(sys.argv[1])([0])[0].numpy()[-1])"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert done.stdout == f"{sum(range(1100))}.0\n", done.stderr


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    path = save_external(tmp_path)
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2404\n")
    with pytest.raises(bg.FormatError, match=f"{name}: is a Git LFS pointer.*git lfs pull"):
        load(path)


@needs_symlinks
def test_the_symlinks_of_a_hugging_face_cache_load(tmp_path):
    save_external(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, name in enumerate(("model.onnx", "weights.bin")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_close(load(snapshot / "model.onnx")(X), [X @ WEIGHT])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../weights.bin"}, "outside the model's folder"),
        ({"location": "{root}/weights.bin"}, "outside the model's folder"),
        pytest.param({"location": "link.bin"}, "outside the model's folder", marks=needs_symlinks),
        ({"location": "other.bin"}, "'other.bin' is missing"),
        ({"offset": "8"}, "2400 bytes at offset 8 of 'weights.bin', which has 2404"),
        ({"offset": "-4"}, "offset -4"),
        ({"offset": "four"}, "four"),
        ({"length": "2000"}, "needs 2400 bytes"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, cause):
    save_external(tmp_path)
    path = save_external(tmp_path / "inner", **{key: value.format(root=tmp_path) for key, value in entries.items()})
    if HAS_SYMLINKS:
        (tmp_path / "inner" / "link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(bg.FormatError, match=f"model.onnx: cannot read the tensor 'w'.*{cause}"):
        load(path)


def test_a_proto_cannot_find_external_data(tmp_path):
    with pytest.raises(bg.FormatError, match="without the model's path"):
        load(onnx.load(save_external(tmp_path), load_external_data=False))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    proto = product()
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(bg.FormatError, match="cut short"):
            load(data[:length])


FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]> F (x) => (y) {{ {} }}'


@pytest.mark.parametrize(
    ("body", "function", "cause"),
    [
        ("a = Add(x, y) y = Neg(a)", "", "cycle: .*Add node 'a'"),
        ("y = Add(x, z)", "", "input 'z' of the Add node 'y' is missing"),
        ("y = Add(x)", "", "input 'B' of the Add node 'y' is missing"),
        ("y = Neg(x, x)", "", "cannot take 2 inputs"),
        ("z = Neg(x)", "", "input 'y' of the graph's output is missing"),
        ("y = Neg(x) y = Abs(x)", "", "'y' is defined twice"),
        ("y = Concat(x, x)", "", "attribute 'axis' of the Concat node 'y' is missing"),
        ("y = local.F(x)", FUNCTION.format("y = local.F(x)"), "local.F calls itself"),
        ("y = local.F(x)", FUNCTION.format("y = Neg(z)"), "input 'z' of the Neg node 'y' is missing"),
    ],
)
def test_a_malformed_graph_is_refused(body, function, cause):
    with pytest.raises(bg.FormatError, match=cause):
        load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }} {function}"))


def test_a_tensor_with_too_little_data_is_refused():
    proto = product()
    proto.graph.initializer[0].dims[0] = 21
    with pytest.raises(bg.FormatError, match="cannot read the tensor 'w'"):
        load(proto)


def test_nodes_may_come_in_any_order_and_unused_ones_are_ignored():
    model = load(parse("g (float[2] x) => (float[2] y) { y = Neg(a) unused = local.Unknown(x) a = Abs(x) }"))
    with bg.options(eager=True):
        assert model([-1, 2])[0].tolist() == [-1, -2]


def test_everything_unsupported_is_listed_at_once():
    proto = parse("""g (float[2] x, bool flag, string[1] text) => (float[2] y) {
        a = local.First(x)
        b = com.microsoft.Second(a)
        c = Cast <to = 17> (b)
        y = If(flag)
        <then_branch = t () => (float[2] p) { p = Third(c) }, else_branch = e () => (float[2] q) { q = Neg(c) }>
    }""")
    with pytest.raises(bg.FormatError) as caught:
        load(proto)
    assert str(caught.value).splitlines()[1:] == [
        "  local.First, at 'a'",
        "  com.microsoft.Second, at 'b'",
        "  Cast of type FLOAT8E4M3FN, at 'c'",
        "  Third, at 'p'",
        "  the input 'text' of type STRING",
    ]


@pytest.mark.parametrize(("opset", "cause"), [(6, "Add of opset 6"), (999, "its opset is 999")])
def test_an_opset_out_of_range_is_refused(opset, cause):
    with pytest.raises(bg.FormatError, match=cause):
        load(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "model.onnx")
    onnx.save(parse("g (float[n, 20] x) => (int64[2, k] places) { places = NonZero(x) }"), "search.onnx")
    np.save("x.npy", X)

    def call(line, status=0):
        with pytest.raises(SystemExit) as caught:
            main(line.split())
        out, err = capsys.readouterr()
        assert caught.value.code == status, err
        return out + err

    return call


def test_the_commands_take_onnx_files(command):
    command("run model.onnx --input x=x.npy -o out.npz")
    assert_close([np.load("out.npz")["logits"]], [X @ WEIGHT])
    command("compile model.onnx -o model.bgx")
    assert_close([bg.load("model.bgx")(X[:1])["logits"]], [X[:1] @ WEIGHT])
    assert "float32[7, 30]" in command("ir model.onnx --dim n=7")
    assert "matmul" in command("profile model.onnx --input x=x.npy")
    command("check model.onnx --dim n=2")
    assert "x: float32[n, 20]" in command("info model.onnx")
    assert json.loads(command("info model.onnx --json"))["ops"] == {"MatMul": 1}


def test_the_commands_take_lengths_that_depend_on_data(command):
    assert "places: int64[2, 40]" in command("run search.onnx --input x=x.npy")
    command("compile search.onnx -o search.bgx")
    assert "places: int64[2, 40]" in command("run search.bgx --input x=x.npy")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model.onnx", "give --input x=FILE.npy"),
        ("run model.onnx --input y=x.npy", "has no such input"),
        ("ir model.onnx --input x=float64[2,20]", "must be float32"),
        ("ir model.onnx --dim m=2", "m"),
        ("info absent.onnx", "No such file"),
    ],
)
def test_a_mistake_gives_one_message(command, line, message):
    assert message in command(line, 2)


def test_without_the_extra_the_message_names_it():
    code = "import sys; sys.modules['onnx'] = None; from brograph.cli import main; main(['info', 'model.onnx'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2 and "pip install '.[onnx]'" in done.stderr


def test_the_manual_lists_the_converters():
    tool = runpy.run_path(str(ROOT / "tools" / "onnx_ops.py"))
    page = (ROOT / "docs" / "onnx.md").read_text()
    assert all(row in page for row in tool["converter_rows"]())
