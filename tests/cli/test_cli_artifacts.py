"""`brograph compile`, `run`, `info` and `export`, called as a user calls them."""

import json
import os
import sys

import numpy as np
import pytest
from systems import needs_limits, resource_limit

import brograph as bg
from brograph.cli import main
from brograph.formats.bgx.container import Artifact

MODEL = """\
import numpy as np
import brograph as bg

TABLE = bg.asarray(np.arange(4096, dtype="float32").reshape(512, 8))


def model(ids):
    return {"file": bg.embedding(ids, TABLE) + TABLE[: ids.shape[0]]}


def twice(x):
    return x * 2


def custom(ids):
    return bg.custom_op(twice, lambda x: x)(ids)
"""
TEXT_IR = "%x = input() : int64[n]\n%w = input(weight=True) : int64[n]\n%0 = add(%x, %w)\nreturn %0\n"
TABLE, IDS = np.arange(4096, dtype="float32").reshape(512, 8), np.array([3, 0, 511])
COMPILE = ("compile", "model.py:model", "--input", "ids=int64[n]")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "graph.ir").write_text(TEXT_IR)
    (tmp_path / "empty.bgx").touch()
    files = {"ids": IDS, "far": IDS + 1, "floats": IDS / 2, "square": np.eye(2, dtype=int), "long": np.zeros(513, int)}
    for name, array in files.items():
        np.save(name, array)

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return caught.value.code, *capsys.readouterr()

    assert call(*COMPILE, "-o", "model.bgx")[0] == 0
    return call


@pytest.mark.parametrize("source", ["model.bgx", "model.py:model"])
def test_run_writes_each_result_under_its_name(run, source):
    assert run("run", source, "--input", "ids=ids.npy", "-o", "out.npz") == (0, "file: float32[3, 8]\n", "")
    np.testing.assert_array_equal(np.load("out.npz")["file"], TABLE[IDS] + TABLE[:3])


def test_text_takes_its_weights_from_files(run):
    assert run("compile", "graph.ir", "--input", "w=far.npy", "--dim", "n=3", "-o", "text.bgx")[0] == 0
    assert run("run", "text.bgx", "--input", "x=ids.npy") == (0, f"output0: int64[3]\n{2 * IDS + 1}\n", "")


def test_an_artifact_is_a_source(run):
    assert "require n <= 512" in run("ir", "model.bgx")[1]
    assert (
        run("compile", "model.bgx", "--dim", "n=3", "--target", "aarch64", "--target", "host", "-o", "model.bgx")[0]
        == 0
    )
    program = bg.load("model.bgx", compile=False)
    assert program.inputs == (bg.Spec((3,), "int64", "ids"),)
    np.testing.assert_array_equal(program(IDS)["file"].numpy(), TABLE[IDS] + TABLE[:3])
    assert json.loads(run("info", "model.bgx", "--json")[1])["code"][0]["target"] == "aarch64"


def test_info_describes_an_artifact_without_linking_it(run, monkeypatch):
    monkeypatch.setattr("brograph.runtime.loader._jit", lambda *_: pytest.fail("linked"))
    status, out, _ = run("info", "model.bgx", "--verify")
    assert status == 0
    assert all(text in out for text in ("ids: int64[n]", "file: float32[n, 8]", "runs here", "Every checksum matches"))
    assert json.loads(run("info", "model.bgx", "--json")[1])["weights"]["bytes"] == TABLE.nbytes


def test_info_describes_weights(run):
    bg.save_weights("w.safetensors", {"a\x1b[2J": TABLE})
    assert run("info", "w.safetensors")[1].splitlines()[1] == r"  'a\x1b[2J: float32[512, 8]'"


def test_verify_finds_a_damaged_weight(run):
    with open("model.bgx", "r+b") as file:
        file.seek(Artifact.open("model.bgx").manifest.weights[0].forms[0].section.offset + 999)
        file.write(b"?")
    assert run("info", "model.bgx")[0] == 0
    message = "Error: model.bgx: weight 0 (float32[512, 8]) is damaged: its checksum does not match\n"
    assert run("info", "model.bgx", "--verify") == run("export", "model.bgx", "-o", "c") == (2, "", message)
    assert run("compile", "model.bgx", "-o", "again.bgx") == run("ir", "model.bgx") == (2, "", message)
    assert not os.path.exists("again.bgx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "absent.bgx", "-o", "old"), "absent.bgx: No such file"),
        (("run", "empty.bgx", "-o", "old"), "empty.bgx: not a brograph artifact: it is empty"),
        (("run", "model.bgx", "-o", "old"), "ids (int64[n]) needs values: give --input ids=FILE.npy"),
        (("run", "model.bgx", "--input", "x=ids.npy", "-o", "old"), "has no such input (it has ids)"),
        (("run", "model.bgx", "--input", "ids=floats.npy", "-o", "old"), "must be int64, but got float64"),
        (("run", "model.bgx", "--input", "ids=square.npy", "-o", "old"), "must have shape ('n',), but got (2, 2)"),
        (("run", "model.bgx", "--input", "ids=long.npy", "-o", "old"), "with n = 513"),
        (("run", "model.bgx", "--input", "ids=far.npy", "-o", "old"), "index 512 is out of range"),
        (("run", "model.bgx", "--input", "ids=ids.npy", "--dim", "n=4"), "has n = 3, but --dim n makes it 4"),
        (("run", "model.bgx", "--input", "ids=ids.npy", "-o", "absent/out.npz"), "absent/out.npz: No such file"),
        ((*COMPILE, "--target", "z80", "-o", "old"), "unknown target 'z80'"),
        ((*COMPILE, "-o", "."), ".: Is a directory"),
        (("compile", "model.py:custom", "--input", "ids=int64[n]", "-o", "old"), "the custom op twice"),
        (("compile", "graph.ir", "-o", "old"), "give --input w=FILE.npy"),
        (("compile", "graph.ir", "--input", "w=ids.npy", "--dim", "n=4", "-o", "old"), "must be int64[4]"),
        (
            ("compile", "graph.ir", "--input", "w=ids.npy", "--input", "y=ids.npy", "--dim", "n=3", "-o", "old"),
            "--input y",
        ),
        (("info", "absent"), "absent: No such file"),
        (("info", "model.py"), "model.py: not a"),
        (("export", "model.py", "-o", "c"), "model.py: not a brograph artifact"),
        (("export", "model.bgx", "-o", "old"), "old: File exists"),
        (("export", "model.bgx", "-o", "c", "--name", "a-b"), "--name a-b: must be a letter"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_the_output(run, tmp_path, arguments, message):
    (tmp_path / "old").write_text("whole")
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err.replace(os.sep, "/")
    assert (tmp_path / "old").read_text() == "whole"


@pytest.mark.parametrize(
    ("arguments", "outputs"),
    [
        ((*COMPILE, "-o", "out/a.bgx"), ["a.bgx"]),
        (("run", "model.bgx", "--input", "ids=many.npy", "-o", "out/a.npz"), ["a.npz"]),
        (("export", "model.bgx", "-o", "out"), ["model.h", "model.o", "model.weights"]),
    ],
)
@needs_limits
def test_a_write_that_runs_out_of_room_leaves_the_output(run, tmp_path, monkeypatch, arguments, outputs):
    # The limit below would also cut the bytecode of a module that the command imports.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    np.save("many.npy", np.arange(512))
    (tmp_path / "out").mkdir()
    for name in outputs:
        (tmp_path / "out" / name).write_text("whole")
    with resource_limit("FSIZE", 8192):
        outcome = run(*arguments)
    assert outcome == (2, "", f"Error: out/{outputs[-1]}: File too large\n")
    assert {name: (tmp_path / "out" / name).read_text() for name in os.listdir("out")} == dict.fromkeys(
        outputs, "whole"
    )


@pytest.mark.parametrize(
    ("command", "option"),
    [("compile", "-o"), ("run", "-o"), ("ir", "--html"), ("ir", "--dot"), ("check", "--save"), ("profile", "--trace")],
)
def test_no_command_overwrites_its_source(run, tmp_path, command, option):
    status, _, error = run(command, "model.py:model", "--input", "ids=ids.npy", option, "./model.py")
    assert status == 2 and "model.py is the source" in error
    assert (tmp_path / "model.py").read_text() == MODEL


def test_an_artifact_is_compiled_again_in_place(run):
    assert run("compile", "model.bgx", "-o", "model.bgx")[0] == 0
    assert run("run", "model.bgx", "--input", "ids=ids.npy")[0] == 0


@pytest.mark.parametrize("command", ["ir", "run"])
@pytest.mark.parametrize(("source", "cause"), [("model:model", "as in model.py:model"), ("lost.ir", "No such file")])
def test_a_mistyped_source_is_blamed_and_not_its_inputs(run, command, source, cause):
    status, _, error = run(command, source, "--input", "ids=ids.npy")
    assert status == 2 and cause in error


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_text_ir_may_have_any_line_ends(run, tmp_path, line_end):
    (tmp_path / "other.ir").write_text(TEXT_IR, newline=line_end)
    assert run("ir", "other.ir") == run("ir", "graph.ir")
