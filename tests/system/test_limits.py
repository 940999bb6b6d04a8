"""What is past a limit is refused before it can take the memory or the time that it asks for."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import past_limits
import pytest

import brograph as bg
from brograph import limits
from brograph.ir.text import parse_graph


def test_each_reader_refuses_what_is_past_a_limit(tmp_path):
    done = subprocess.run(
        [sys.executable, past_limits.__file__], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    refusals = json.loads(done.stdout)
    for name, (_, cause, _) in past_limits.CASES.items():
        assert re.search(cause, refusals.get(name, "it was not refused")), name


def test_a_shape_at_the_limits_is_read():
    shape = (limits.MAX_ELEMENTS, *[1] * (limits.MAX_AXES - 1))
    assert parse_graph(f"%x = input() : float32{list(shape)}\nreturn %x").outputs[0].shape == shape


def test_a_tree_that_can_be_saved_can_be_loaded(tmp_path):
    def saved(depth):
        x = np.ones(1, np.float32)
        bg.compile(lambda x: past_limits.nested(depth, x, lambda tree: [tree]), x).save(tmp_path / "deep.bgx")
        return bg.load(tmp_path / "deep.bgx")

    assert len(saved(limits.MAX_NESTING).outputs) == 1
    with pytest.raises(ValueError, match="nested at most 32 deep"):
        saved(limits.MAX_NESTING + 1)


def test_the_manual_gives_every_limit():
    page = (Path(__file__).parents[2] / "docs/guarantees.md").read_text("utf-8")
    stated = re.findall(r"^\| `(MAX_\w+)` \| (2\^)?([\d,]+) \|", page, re.MULTILINE)
    values = {name: 2 ** int(number) if power else int(number.replace(",", "")) for name, power, number in stated}
    assert values == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
