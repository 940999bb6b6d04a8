"""A new dot instruction is one record and one macro."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import brograph as bg

RECORD = """
    Dot("bytewise", int8, uint8, int32, spare=4),
"""
MACRO = """
{% macro bytewise(name, dot, cell, left, right, run=none) %}
{% set sums, bytes = dot.vector, dot.vector.of(dot.left) %}
%{{ name }}.sum0 = load {{ sums }}, ptr {{ cell }}
{% for k in range(dot.depth) %}
  {% set part = "%" ~ name ~ ".bytewise" ~ k %}
  {% for side, value, widen in (("left", left, "sext"), ("right", right, "zext")) %}
    {{ part }}.{{ side }}.bytes = shufflevector {{ dot.operand }} {{ value }}, {{ dot.operand }} poison,
        {{ sums }} {{ ll.numbers("i32", range(k, dot.operand.lanes, dot.depth)) }}
    {{ part }}.{{ side }} = {{ widen }} {{ bytes }} {{ part }}.{{ side }}.bytes to {{ sums }}
  {% endfor %}
  {{ part }} = mul {{ sums }} {{ part }}.left, {{ part }}.right
  %{{ name }}.sum{{ k + 1 }} = add {{ sums }} %{{ name }}.sum{{ k }}, {{ part }}
{% endfor %}
store {{ sums }} %{{ name }}.sum{{ dot.depth }}, ptr {{ cell }}
{% endmacro %}
"""
SCRIPT = """
import numpy as np
import brograph as bg

random = np.random.default_rng(0)
x, weight = random.integers(-128, 128, (13, 96), np.int8), random.integers(-128, 128, (96, 70), np.int8)
weights = bg.asarray(weight)
program = bg.compile(lambda x: x.astype(bg.float32) @ weights.astype(bg.float32), x)
assert "bytewise" in bg.dump(program, "llvm")
np.testing.assert_array_equal(program(x), x.astype(np.int32) @ weight)
"""


def test_a_record_and_a_macro_give_right_products(tmp_path):
    products = shutil.copytree(Path(bg.__file__).parent, tmp_path / "brograph") / "codegen/kernels/products"
    table, macros = products / "dots.py", products / "dots.ll.j2"
    table.write_text(table.read_text().replace("DOTS = (", "DOTS = (" + RECORD))
    macros.write_text(macros.read_text() + MACRO)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "BROGRAPH_EAGER": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True, timeout=300)
