"""An artifact holds no large weight twice, and what it leaves out is made again with nothing to compile."""

import numpy as np
import pytest

import brograph as bg
from brograph.compiler import driver
from brograph.formats.bgx.container import Artifact

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((515, 64), np.float32)
CODES = RANDOM.integers(-128, 128, (2048, 64), np.int8)
IDS = np.array([3, 514, 7])


def winograd():
    filters = bg.asarray(RANDOM.standard_normal((64, 64, 3, 3), np.float32))
    return lambda x: bg.conv2d(x, filters, padding=1), RANDOM.standard_normal((1, 64, 32, 32), np.float32), 64 * 64 * 36


def tied():
    table = bg.asarray(TABLE)
    return lambda ids: bg.linear(table[ids], table), IDS, TABLE.nbytes


def quantised():
    codes = bg.asarray(CODES)
    return lambda x: bg.linear(x, codes.astype(bg.float32) * 0.1), TABLE[:3], CODES.nbytes * 5 // 4


def quantised_and_tied():
    codes = bg.asarray(CODES)
    return lambda ids: bg.linear(codes[ids].astype(bg.float32), codes.astype(bg.float32) * 0.1), IDS, CODES.nbytes


@pytest.mark.parametrize("model", [winograd, tied, quantised, quantised_and_tied])
def test_a_weight_is_stored_in_one_form(model, tmp_path, monkeypatch):
    function, x, size = model()
    program, path = bg.compile(function, x), tmp_path / "model.bgx"
    program.save(path)
    manifest, expected = Artifact.open(path).manifest, program(x).numpy()
    values = [*manifest.weights, *(each.value for each in manifest.derived)]
    assert size <= sum(form.section.size for value in values for form in value.forms) < 1.1 * size
    with monkeypatch.context() as patch:
        patch.setattr(driver, "_code_for", None)
        assert np.array_equal(bg.load(path)(x).numpy(), expected)
    with bg.options(eager=True):
        np.testing.assert_allclose(bg.load(path)(x).numpy(), expected, atol=1e-4 * np.abs(expected).max())


def test_the_graph_is_parsed_only_when_it_is_needed(tmp_path, monkeypatch):
    total = bg.State(np.float32(1))

    def step(x):
        total.value = total.value + bg.sum(x[1:] * x[:-1])
        return x * total.value

    bg.compile(step, bg.Spec(("n",), "float32")).save(tmp_path / "m.bgx")
    with monkeypatch.context() as patch:
        patch.setattr(Artifact, "graph", lambda _: pytest.fail("parsed"))
        assert bg.load(tmp_path / "m.bgx").clone()(np.float32([2, 3])).tolist() == [14, 21]
    program = bg.load(tmp_path / "m.bgx")
    traced = bg.compile(lambda x: program(x) + 1, bg.Spec(("m",), "float32"))
    assert traced(np.float32([2, 3])).tolist() == [15, 22]
