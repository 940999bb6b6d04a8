"""The manual's examples run, the ops that it names exist, and the op reference is current."""

import ast
import functools
import inspect
import re
import runpy
from pathlib import Path
from unittest import mock

import jinja2
import numpy as np
import onnx.parser
import pytest

import brograph as bg
from brograph.codegen import render
from brograph.codegen.lower import _registered
from brograph.ir.node import PRIMITIVES

DOCS = Path(__file__).parent.parent / "docs"
OP_REFERENCE = runpy.run_path(str(DOCS.parent / "tools" / "op_reference.py"))


@pytest.mark.parametrize(
    "page",
    [
        "../README.md",
        "guide.md",
        "training.md",
        "quantization.md",
        "deploying.md",
        "debugging.md",
        pytest.param("language-models.md", marks=pytest.mark.peers),
        pytest.param("pytorch.md", marks=pytest.mark.peers),
    ],
)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(DOCS / page)


def test_the_example_for_onnx_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        masked (int64[b, n] input_ids, int64[b, n] attention_mask) => (int64[b, n] y) {
            y = Mul(input_ids, attention_mask)
        }""")
    onnx.save(model, "model.onnx")
    # The page's other block is quoted from the source, and would register its converter twice.
    block = re.search(r"^```python\n(.*?)^```", (DOCS / "onnx.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)[1]
    names = {"ids": np.array([[4, 5]]), "mask": np.array([[1, 0]])}
    exec(block, names)
    assert names["hidden"].tolist() == [[4, 0]]


def test_the_examples_for_contributors_run():
    page, environment = DOCS.parent / "CONTRIBUTING.md", render._environment()
    # The other is a dot instruction's macro, which `test_dots.py` runs.
    template, _ = re.findall(r"^```jinja\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    loader = jinja2.ChoiceLoader([jinja2.DictLoader({"count_positive.ll.j2": template}), environment.loader])
    with mock.patch.object(environment, "loader", loader), mock.patch.dict(PRIMITIVES), mock.patch.dict(_registered):
        run_examples(page)


def run_examples(page):
    text, names = page.read_text("utf-8"), {}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    for block in blocks:
        # Blank lines in front make a traceback point at the page's own line.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), names)


def test_every_public_op_has_a_docstring():
    ops = OP_REFERENCE["public_ops"]()
    assert {"add", "random.uniform"} <= set(ops)
    assert [name for name, op in ops.items() if not op.__doc__] == []


def test_every_public_name_is_in_the_manual():
    words = {word for page in DOCS.glob("*.md") for word in re.findall(r"\w+", page.read_text("utf-8"))}
    assert {"Tensor", "add", "bool", "pi"} <= set(bg.__all__)
    assert set(bg.__all__) - words == set()


def test_the_op_reference_is_current():
    is_current = (DOCS / "ops.md").read_text("utf-8") == OP_REFERENCE["page"]()
    assert is_current, "run: python tools/op_reference.py"


def test_the_names_and_calls_for_brotensors_users_exist():
    snippets = re.findall(r"`([^`]*\bbg\.[^`]*)`", (DOCS / "brotensor.md").read_text("utf-8"))
    assert len(snippets) > 100

    def public(node):
        first, *names = ast.unparse(node).split(".")
        return functools.reduce(getattr, names, bg) if first == "bg" and all(map(str.isidentifier, names)) else None

    for node in (node for snippet in snippets for node in ast.walk(ast.parse(snippet))):
        if isinstance(node, ast.Attribute):
            public(node)
        elif isinstance(node, ast.Call) and (op := public(node.func)):
            inspect.signature(op).bind(*node.args, **{each.arg: each.value for each in node.keywords})
