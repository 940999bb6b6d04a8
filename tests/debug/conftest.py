import sys
from typing import NamedTuple

import pytest

from brograph.cli import main

MODEL = """\
import numpy as np
import brograph as bg

random = np.random.default_rng(0)
W = bg.asarray(random.standard_normal((24, 16), "float32"))
TABLE = bg.asarray(random.standard_normal((1000, 8), "float32"))


def block(x):
    hidden = bg.tanh(bg.linear(x, W))
    total = bg.sum(hidden * hidden, axis=-1, keepdims=True)
    return hidden / total


def logs(x):
    return bg.log(block(x))


def embed(ids):
    return bg.embedding(ids, TABLE)


def twice(x):
    return bg.exp(x) + bg.exp(x)
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Calls `brograph` in a folder that holds `model.py`."""
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        return Outcome(caught.value.code, *capsys.readouterr())

    return call
