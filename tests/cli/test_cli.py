"""The command, called as a user calls it."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import brograph as bg
from brograph.cli import demo, demo_model, main
from brograph.compiler.listing import STAGES
from brograph.ir.text import parse_graph

MODEL = """\
import numpy as np
import brograph as bg
from sibling import TABLE

print("loading")


def model(x, scale=2.0, *, shift):
    return bg.exp(x) * scale + shift


def rows(x, /):
    return x + TABLE[: x.shape[0]]


def total(*parts):
    return parts[0] - parts[1]


def wrong(x):
    return x @ x


class Net:
    def forward(self, x):
        return -x


net, jitted = Net(), bg.jit(model)
with bg.options(eager=True):
    program = bg.compile(rows, bg.Spec(("n",), "float32"))

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""
TEXT_IR = "%x = input() : float32[n]\n%0 = exp(%x) : float32[n]\nreturn %0\n"
INPUTS = ("--input", "shift=float32[]", "--input", "x=float32[batch, 3]")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calls the command in a folder of sample files."""
    files = {
        "model.py": MODEL,
        "sibling.py": "import numpy as np, brograph as bg\nTABLE = bg.asarray(np.ones(8, 'float32'))\n",
        "broken.py": "def model(:\n",
        "exits.py": "import sys\nsys.exit('no config')\n",
        "graph.ir": TEXT_IR,
        "cut.ir": TEXT_IR[:35],
        "empty.npy": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "x.npy", np.zeros((5, 3), np.float32))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return Outcome(caught.value.code, *capsys.readouterr())

    yield call
    sys.modules.pop("sibling", None)


def printed_graph(outcome):
    assert outcome.status == 0, outcome.err
    return parse_graph(outcome.out)


def input_types(graph):
    return [(node.attributes.name, str(node.shape)) for node in graph.inputs if not node.attributes.weight]


@pytest.mark.parametrize("function", ["model", "jitted"])
def test_a_function_s_graph_is_all_that_is_printed(run, function):
    outcome = run("ir", f"model.py:{function}", *INPUTS)
    graph = printed_graph(outcome)
    assert input_types(graph) == [("x", "(batch, 3)"), ("shift", "()")]
    assert {"exp", "multiply", "add"} <= {node.name for node in graph.nodes}
    assert outcome.err == "loading\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("model.py:model", *INPUTS, "--dim", "batch=7"), [("x", "(7, 3)"), ("shift", "()")]),
        (("model.py:net.forward", "--input", "x=x.npy"), [("x", "(5, 3)")]),
        (("model.py:rows", "--input", "x=float32[n,]"), [("x", "(n,)")]),
        (("model.py:total", "--input", "b=int8[2]", "--input", "a=int8[]"), [("b", "(2,)"), ("a", "()")]),
        (("model.py:program", "--dim", "n=4"), [("x", "(4,)")]),
        (("graph.ir",), [("x", "(n,)")]),
        (("graph.ir", "--dim", "n=0"), [("x", "(0,)")]),
    ],
)
def test_ways_to_describe_inputs(run, arguments, expected):
    assert input_types(printed_graph(run("ir", *arguments))) == expected


def test_a_dump_saved_on_windows_reads_back(run, tmp_path):
    dumped = run("ir", "model.py:rows", "--input", "x=float32[n]").out
    (tmp_path / "saved.ir").write_text(dumped, "utf-8-sig", newline="\r\n")
    assert run("ir", "saved.ir").out == dumped


def test_text_gains_the_requirements_that_it_left_out(run, tmp_path):
    lines = ["%x = input() : int8[n]", "%t = input() : int8[8]", "%0 = slice(%t, starts=(0,), steps=(1,)) : int8[n]"]
    (tmp_path / "slice.ir").write_text("\n".join([*lines, "return %0"]))
    assert "require n <= 8" in run("ir", "slice.ir").out


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_prints(run, stage):
    outcome = run("ir", "graph.ir", "--stage", stage)
    assert outcome.status == 0
    assert {"llvm": "define ", "asm": "ret"}.get(stage, "exp") in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("absent.py:model",), "absent.py: No such file"),
        (("[bold]:smile:[/x].ir",), "[bold]:smile:[/x].ir: No such file"),
        ((".",), ".: Is a directory"),
        (("x.npy",), "x.npy: not a file of text IR"),
        (("cut.ir",), "cut.ir, line 2: "),
        (("model.py",), "as in model.py:model"),
        (("model.py:modle",), "has no 'modle' (it defines model, rows,"),
        (("model.py:TABLE",), "must be a function, but is of type Tensor"),
        (("model.py:Net",), "name an instance"),
        (("broken.py:model",), "SyntaxError: invalid syntax (broken.py, line 1)"),
        (("exits.py:model",), "exits.py, line 2: SystemExit: no config"),
        (("model.py:wrong", "--input", "x=float32[2,3]"), "model.py, line 21: ValueError: matmul"),
        (("model.py:model", "--input", "x=int8[]"), "model needs 'shift'"),
        (("model.py:model", "--input", "y=int8[]"), "no such parameter (it has x, scale, shift)"),
        (("model.py:rows", "--input", "x"), "needs a name and a value"),
        (("model.py:rows", "--input", "x=float32"), "expected a type such as float32[batch,64]"),
        (("model.py:rows", "--input", "x=float33[2]"), "unsupported dtype 'float33'"),
        (("model.py:rows", "--input", "x=float32[-1]"), "whole number or a name, but got '-1'"),
        (("model.py:rows", "--input", "x=int8[]", "--input", "x=int8[]"), "--input x is given twice"),
        (("model.py:rows", "--input", "x=absent.npy"), "absent.npy: No such file"),
        (("model.py:rows", "--input", "x=empty.npy"), "x=empty.npy: cannot read an array"),
        (("model.py:rows", "--input", "x=float32[n]", "--dim", "m=2"), "no such length (they have n)"),
        (("graph.ir", "--dim", "m=2"), "no such length (they have n)"),
        (("graph.ir", "--dim", "n=-2"), "must be a whole number"),
        (("graph.ir", "--input", "x=int8[]"), "declares its own inputs"),
        (("graph.ir", "--stage", "[/red]"), "--stage [/red]: there is no such stage (there are graph, "),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(run, arguments, message):
    outcome = run("ir", *arguments)
    (line,) = outcome.err.removeprefix("loading\n").splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert line.startswith("Error: ")
    assert message in line.replace(os.sep, "/")


@pytest.mark.parametrize("arguments", [("[/x]",), ("ir",), ("ir", "graph.ir", "--[/x]")])
def test_wrong_usage_exits_with_status_2(run, arguments):
    outcome = run(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert "Error: " in outcome.err


def test_a_bad_variable_is_the_user_s_mistake(run, monkeypatch):
    monkeypatch.setenv("BROGRAPH_THREADS", "many")
    outcome = run("demo")
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.startswith("Error: BROGRAPH_THREADS: ")


def test_help_shows_types_as_they_are_written(run):
    assert "int64[batch,seq]" in run("ir", "--help").out


def test_the_demo_runs_as_a_module_with_nothing_on_the_path():
    environment = {**os.environ, "PATH": "", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-m", "brograph", "demo"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "All agree within" in done.stdout
    assert "The loaded program gives the same bits" in done.stdout
    assert "0 more kernels and 0 eager ops" in done.stdout
    operations, kernels = map(int, re.search(r"(\d+) primitive operations run as (\d+) kernels", done.stdout).groups())
    assert kernels <= 8 * demo_model.LAYERS < operations


def test_the_demo_fails_on_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(demo_model, "LAYERS", 0)
    monkeypatch.setattr(demo, "_compile", lambda encoder: bg.compile(lambda ids: encoder(ids) * np.nan, demo.IDS))
    outcome = run("demo")
    assert outcome.status == 1
    assert "results differ" in outcome.err
