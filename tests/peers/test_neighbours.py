"""PyTorch and Numba in one process with brograph. Numba shares its llvmlite, and PyTorch has its own LLVM and pool."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.peers

STEPS = {
    "brograph": """
import brograph as bg
number += 1
with bg.options(threads=2):
    result = bg.jit(lambda x: bg.tanh(x[number:] @ x).sum(axis=1))(x).numpy()
np.testing.assert_allclose(result, np.tanh(x[number:] @ x).sum(axis=1), atol=1e-3)
""",
    "torch": """
import torch
torch.set_num_threads(2)
np.testing.assert_allclose(torch.from_numpy(x) @ torch.from_numpy(x), x @ x, atol=1e-4)
""",
    "numba": """
import numba
result = numba.njit(parallel=True)(lambda x: np.tanh(x).sum())(x.astype(float))
np.testing.assert_allclose(result, np.tanh(x.astype(float)).sum())
""",
}
START = """
import numpy as np
x, number = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16, 0
"""


@pytest.mark.parametrize("neighbour", ["torch", "numba"])
@pytest.mark.parametrize("direction", [1, -1], ids=["after", "before"])
def test_each_works_whichever_is_loaded_first(neighbour, direction):
    script = START + 2 * "".join([STEPS["brograph"], STEPS[neighbour]][::direction])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
