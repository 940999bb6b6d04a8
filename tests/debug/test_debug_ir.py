"""The diffs between passes, and DOT. Graphviz itself says what a label means."""

import json
import shutil
import subprocess

import pytest

import brograph as bg
from brograph.debug.dot import stage_dot
from brograph.ir.passes.pipeline import PASSES

NAMES = ['a"b', "</script><script>alert(1)</script>", "back\\slash\\N\\", "&amp; <b>", "é; }"]
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def drawn(dot):
    return json.loads(subprocess.run(["dot", "-Tjson"], input=dot.encode(), capture_output=True, check=True).stdout)


def texts(item):
    return [step["text"] for step in item.get("_ldraw_", []) if step["op"] == "T"]


def oddly_named():
    with bg.options(eager=True):
        return bg.compile(lambda *xs: sum(xs[1:], xs[0]), *(bg.Spec((NAMES[0],), "float32", name) for name in NAMES))


def test_a_diff_holds_only_what_the_pass_changed(command):
    outcome = command("ir", "model.py:twice", "--input", "x=float32[4]", "--diff", "--stage", "common")
    assert [line for line in outcome.out.splitlines() if line[0] in "+-"][1:] == [
        "+++ common",
        "-%1 = exp(%x) : float32[4]",
        "-%2 = add(%0, %1) : float32[4]",
        "+%2 = add(%0, %0) : float32[4]",
    ]


def test_without_a_stage_every_pass_is_reported_in_order(command):
    lines = command("ir", "model.py:twice", "--input", "x=float32[4]", "--diff").out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith(("+++ ", "# "))] == list(PASSES)


@needs_graphviz
def test_dot_has_a_cluster_for_each_kernel_and_the_reason_between_them(command, tmp_path):
    outcome = command("ir", "model.py:block", "--input", "x=float32[8,16]", "--dot", "graph.dot")
    assert (outcome.status, outcome.out) == (0, "")
    picture = drawn((tmp_path / "graph.dot").read_text())
    assert [texts(item) for item in picture["objects"] if "nodes" in item] == [["0: matmul kernel"], ["1: rows kernel"]]
    assert {text for edge in picture["edges"] for text in texts(edge)} == {"matmul and rows need different loops"}


@needs_graphviz
@pytest.mark.parametrize("stage", ["graph", "kernels"])
def test_names_stay_text_in_dot(stage):
    picture = drawn(stage_dot(oddly_named().graph, stage))
    labels = [texts(item)[0] for item in picture["objects"]]
    assert [label.partition(" = input ")[2] for label in labels if " = input " in label] == NAMES


@pytest.mark.parametrize("stage", ["llvm", "asm"])
def test_names_do_not_reach_the_code(stage):
    code = bg.dump(oddly_named(), stage)
    assert "ret" in code
    assert not any(name in code for name in NAMES)
