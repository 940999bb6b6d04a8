"""What every command does with its files: it overwrites none that it reads, and shows their names as text."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from systems import HAS_SYMLINKS

import brograph as bg
from brograph.cli import main
from brograph.compiler.listing import STAGES

X = np.float32([1, -2, 3])
MODEL = """\
import numpy as np
import brograph as bg
import sibling_of_the_model

W = bg.load_weights("shards")["w"] + np.load("extra.npy")


def model(x):
    return x * W
"""
WRITERS = [
    ("run", "-o"),
    ("compile", "-o"),
    ("check", "--save"),
    ("profile", "--trace"),
    ("ir", "--html"),
    ("ir", "--dot"),
]
READERS = ["run", "check", "profile", "ir"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"
ODD = "a\x1b[2J\x9b[bold]</script>\nFORGED"


def onnx_model(x="x", y="y", length=3, op="Mul", domain=""):
    given, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [length]) for name in (x, y))
    node = helper.make_node(op, [x, "w"], [y], name=ODD, domain=domain)
    graph = helper.make_graph([node], "g", [given], [result], [numpy_helper.from_array(np.float32([2]), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(ODD, 1)])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", X)
    np.save("extra.npy", X)
    os.mkdir("shards")
    bg.save_weights("shards/model-1-of-1.safetensors", {"w": X})
    Path("model.py").write_text(MODEL)
    Path("sibling_of_the_model.py").touch()
    onnx.save(onnx_model(), "m.onnx", save_as_external_data=True, location="data", size_threshold=0)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, *["--seconds", "0"] * (arguments[0] == "profile")])
        return ended.value.code, *capsys.readouterr()

    yield run
    sys.modules.pop("sibling_of_the_model", None)


@pytest.mark.parametrize(("command", "option"), WRITERS)
@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("m.onnx", ["m.onnx", "data", "x.npy"]),
        ("model.py:model", ["model.py", "sibling_of_the_model.py", "extra.npy", "shards/model-1-of-1.safetensors"]),
    ],
)
def test_no_output_overwrites_a_file_that_was_read(run, command, option, source, files):
    for number, file in enumerate(files):
        before = Path(file).read_bytes()
        (os.symlink if HAS_SYMLINKS else os.link)(file, f"soft{number}")
        os.link(file, f"hard{number}")
        for output in (file, f"shards/../{file}", f"soft{number}", f"hard{number}"):
            status, _, error = run(command, source, "--input", "x=x.npy", option, output)
            assert status == 2 and "would be overwritten" in error, output
        assert Path(file).read_bytes() == before


@pytest.mark.parametrize(("command", "option"), WRITERS)
def test_an_earlier_output_is_replaced_but_not_another_format(run, command, option):
    for _ in range(2):
        assert run(command, "m.onnx", "--input", "x=x.npy", option, "out")[0] == 0
    status, _, error = run(command, "m.onnx", "--input", "x=x.npy", option, "w.safetensors")
    assert status == 2 and "the name says a safetensors file" in error


def test_outputs_do_not_overwrite_each_other_or_the_exported_artifact(run):
    assert "written twice" in run("ir", "m.onnx", "--html", "out", "--dot", "./out")[2]
    assert run("compile", "m.onnx", "-o", "m.weights")[0] == run("compile", "m.weights", "-o", "m.weights")[0] == 0
    assert "would be overwritten" in run("export", "m.weights", "-o", ".")[2]
    assert not {"out", "m.h", "m.o"} & set(os.listdir())
    np.testing.assert_array_equal(bg.load("m.weights")(X)["y"].numpy(), X * 2)


def test_a_program_is_not_saved_under_another_formats_name(tmp_path):
    with pytest.raises(ValueError, match=r"the name says an ONNX model.*\.bgx"):
        bg.compile(lambda x: x, X).save(tmp_path / "m.onnx")


def assert_is_text(text):
    assert text.replace("\n", "").replace("\t", "").isprintable() and "\nFORGED" not in text, text


def odd_artifact():
    state, names = bg.State(X, name=ODD), {}
    source = "def model(x):\n    state.value += bg.log(x).sum()\n    return {ODD: bg.log(x)}"
    exec(compile(source, f"{ODD}.py", "exec"), {"bg": bg, "state": state, "ODD": ODD}, names)
    bg.compile(names["model"], bg.Spec((ODD,), "float32", ODD)).save("odd.bgx")


@pytest.mark.parametrize("source", ["odd.onnx", "odd.bgx"])
def test_names_from_a_file_are_shown_as_text(run, source):
    onnx.save(onnx_model(ODD, ODD + "y", ODD), "odd.onnx")
    odd_artifact()
    given = ("--input", f"{ODD}=x.npy")
    commands = [("info",), ("ir", "--diff"), ("ir", "--html", "page", "--dot", "dot"), ("compile", "-o", "again.bgx")]
    commands += [("ir", "--stage", stage) for stage in STAGES]
    commands += [(command, *given) for command in ("run", "check", "profile")]
    for command, *options in commands:
        status, out, error = run(command, source, *options)
        assert status == 0, error
        assert_is_text(out + error)
    assert run("export", "again.bgx", "-o", ".")[0] == 0
    for file in ("page", "dot", "again.h"):
        assert_is_text(Path(file).read_text())
    assert "[bold]</script>" not in Path("page").read_text()
    for command, *options in [("run",), ("check",), ("profile", "--dim", "n=1"), ("run", "--input", "other=x.npy")]:
        status, _, error = run(command, source, *options)
        assert status == 2 and "\\x1b[2J" in error
        assert_is_text(error)


@pytest.mark.parametrize("command", ["info", *READERS])
def test_an_odd_op_is_shown_as_text(run, command):
    onnx.save(onnx_model(op=ODD, domain=ODD), "odd.onnx")
    _, out, error = run(command, "odd.onnx")
    assert "\\x1b[2J" in out + error
    assert_is_text(out + error)


@pytest.mark.parametrize("command", ["compile", *READERS])
@pytest.mark.parametrize(
    ("source", "pointer"),
    [(name, name) for name in ("m.bgx", "m.onnx", "m.ir")]
    + [("m.onnx", "data"), ("m.onnx", "x.npy")]
    + [("model.py:model", name) for name in ("model.py", "shards/model-1-of-1.safetensors")],
)
def test_a_git_lfs_pointer_is_named(run, command, source, pointer):
    Path(pointer).write_text(POINTER)
    status, _, error = run(command, source, "--input", "x=x.npy", *["-o", "out.bgx"] * (command == "compile"))
    assert status == 2 and "Git LFS pointer" in error and str(Path(pointer)) in error


@pytest.mark.parametrize("name", ["m.bgx", "m.onnx", "m.gguf", "m.safetensors", "m.npz", "m.safetensors.index.json"])
def test_info_and_export_name_a_git_lfs_pointer(run, name):
    Path(name).write_text(POINTER)
    for status, _, error in (run("info", name), run("export", name, "-o", "c")):
        assert status == 2 and f"{name}: is a Git LFS pointer" in error
