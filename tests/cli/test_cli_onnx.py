"""What the commands say of an ONNX model's nodes."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx_models import parse, random

import brograph as bg
from brograph.cli import main
from brograph.onnx import load

MODEL = """g (int64[n] ids, float[m, 8] x) => (float[n, 8] y, float[n, 8] z) {
    ["/embed/Gather"] rows = Gather(table, ids)
    ["/layer/MatMul"] product = MatMul(rows, w)
    ["/layer/Mish"] y = Mish(product)
    [sum] z = Einsum <equation = "ij,ij->ij"> (y, x)
}"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL, table=random(5, 8), w=random(8, 8)), "m.onnx")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("source", ["m.onnx", "m.bgx"])
def test_the_profile_names_the_nodes_of_each_kernel(source, run):
    assert run("compile", "m.onnx", "-o", "m.bgx")[0] == 0
    command = ["profile", source, "--dim", "n=3", "--dim", "m=3", "--seconds", "0"]
    (labels,) = (
        each["labels"] for each in json.loads(run(*command, "--json")[1])["kernels"] if "matmul" in each["kind"]
    )
    assert "MatMul node '/layer/MatMul'" in labels and "Tanh node '/layer/Mish'" in labels
    assert ", ".join(labels) in run(*command)[1] and "Gather node '/embed/Gather'" in run(*command)[1]


def test_a_call_that_is_refused_names_the_node():
    load("m.onnx").compile().save("m.bgx")
    program = bg.load("m.bgx")
    with pytest.raises(IndexError, match=r"Gather node '/embed/Gather': .* 7 is out of range"):
        program(np.array([0, 7]), random(2, 8))
    with pytest.raises(ValueError, match="Einsum node 'sum': "):
        program(np.array([0, 1]), random(3, 8))


def test_an_input_with_an_initialiser_is_fed_only_if_it_is_named(run):
    onnx.save(parse("g (float[2] x, float[2] k) => (float[2] y) { y = Mul(x, k) }", k=np.float32([2, 3])), "o.onnx")
    np.save("x.npy", np.float32([5, 7]))
    assert "left out:\n  k: float32[2]" in run("info", "o.onnx")[1]
    for given, expected in ([], "[10. 21.]"), (["--input", "k=x.npy"], "[25. 49.]"):
        assert run("compile", "o.onnx", "-o", "o.bgx", *given)[0] == 0
        for source in "o.onnx", "o.bgx":
            assert expected in run("run", source, "--input", "x=x.npy", *given)[1]
        assert run("check", "o.onnx", *given)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m.onnx --onnxruntime", "pip install onnxruntime"),
        ("m.bgx --onnxruntime", "needs an .onnx file"),
        ("m.onnx --onnxruntime --save a.npz", "does not go with"),
        ("m.onnx --tolerance 0.1", "goes with --onnxruntime"),
        ("m.onnx --onnxruntime --tolerance nan", "at least 0"),
    ],
)
def test_a_comparison_with_onnx_runtime_that_cannot_be_made(arguments, cause, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, error = run("check", *arguments.split())
    assert status == 2 and cause in error
