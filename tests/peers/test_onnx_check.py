"""`brograph check --onnxruntime` finds a converter that has been made wrong."""

import json

import onnx
import pytest
from onnx_models import parse, random

import brograph as bg
from brograph.cli import main
from brograph.onnx.registry import CONVERTERS, converts

pytestmark = pytest.mark.peers

PLAIN = "a = MatMul(x, w) [early] b = Sin(a) c = Relu(b) [late] y = Sin(c)"
BRANCHED = """a = MatMul(x, w) top = ReduceMax <keepdims = 0> (a) zero = Constant <value_float = 0.0> ()
    flag = Greater(top, zero)
    y = If(flag) <then_branch = t () => (float[n, 8] u) { r = Relu(a) [early] u = Sin(r) },
                  else_branch = e () => (float[n, 8] v) { [late] v = Sin(a) }>"""
SEQUENCE = """a = MatMul(x, w) s = SequenceConstruct(x, a) one = Constant <value_int = 1> () b = SequenceAt(s, one)
    [early] y = Sin(b)"""
NOISY = "r = RandomNormalLike(x) a = MatMul(r, w) [early] y = Sin(a)"


@pytest.fixture
def check(tmp_path, capsys):
    def check(body, *arguments):
        onnx.save(parse(f"g (float[n, 8] x) => (float[n, 8] y) {{ {body} }}", w=random(8, 8)), tmp_path / "m.onnx")
        with pytest.raises(SystemExit) as ended:
            main(["check", str(tmp_path / "m.onnx"), "--onnxruntime", "--dim", "n=3", *arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return check


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.delitem(CONVERTERS, "Sin")

    @converts("Sin")
    def sine(x: bg.Tensor) -> bg.Tensor:
        return bg.sin(x) * 1.01


@pytest.mark.parametrize("body", [PLAIN, BRANCHED, SEQUENCE], ids=["plain", "branched", "sequence"])
def test_a_right_model_agrees(body, check):
    status, text = check(body)
    assert status == 0 and "Compiled agrees with ONNX Runtime" in text


@pytest.mark.parametrize("body", [PLAIN, BRANCHED, SEQUENCE, NOISY], ids=["plain", "branched", "sequence", "noisy"])
@pytest.mark.usefixtures("wrong_sine")
def test_the_first_wrong_node_is_named(body, check):
    status, text = check(body)
    assert status == 1 and "The first difference is in Sin node 'early'" in text
    assert json.loads(check(body, "--json")[1])["first_difference"]["name"] == "early"


@pytest.mark.usefixtures("wrong_sine")
def test_the_tolerance_can_be_raised(check):
    assert check(PLAIN, "--tolerance", "0.05")[0] == 0


def test_noise_is_blamed_on_no_node(check):
    status, text = check(NOISY)
    assert status == 1 and "Nodes checked: 2.\nThe model draws random numbers" in text


def test_a_model_that_onnx_runtime_refuses(check):
    status, text = check("i = Cast <to = 16> (x) j = Sin(i) y = Cast <to = 1> (j) z = Identity(w)")
    assert status == 2 and "ONNX Runtime cannot run it" in text
