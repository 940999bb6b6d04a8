"""Ops that are composed from others: each compiles, saves, loads and gives the right values with no eager op."""

import pytest
from onnx_cases import CASES
from onnx_models import assert_close

import brograph as bg
from brograph.onnx import load


@pytest.mark.parametrize(("proto", "x", "expected"), CASES)
def test_a_saved_program_gives_the_right_values(proto, x, expected, tmp_path):
    eager_ops = bg.stats().eager_ops
    load(proto).compile().save(tmp_path / "model.bgx")
    assert_close(bg.load(tmp_path / "model.bgx")(x), expected)
    assert bg.stats().eager_ops == eager_ops
