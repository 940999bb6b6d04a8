"""Single fused kernels against eager PyTorch, at round and odd sizes. Each side takes and gives its own tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.row import OURS, Row, Run, Setup, Work

Shape = tuple[int, ...]
# Written once for both sides: the first argument is `brograph` or `torch.nn.functional`, then the input and weights.
Formula = Callable[..., Any]


def _linear_gelu(ops: Any, x: Any, weight: Any, bias: Any) -> Any:
    return ops.gelu(ops.linear(x, weight, bias))


def _layer_norm(ops: Any, x: Any, weight: Any, bias: Any) -> Any:
    return ops.layer_norm(x, weight.shape, weight, bias)


def _softmax(ops: Any, x: Any) -> Any:
    return ops.softmax(x, dim=-1) if ops.__name__ == "torch.nn.functional" else ops.softmax(x, axis=-1)


def _chain(ops: Any, x: Any, scale: Any, shift: Any) -> Any:
    return ops.silu(x * scale + shift) * 0.5 + x


def _arrays(shapes: list[Shape]) -> list[np.ndarray]:
    """The input, and weights scaled as a trained layer's are."""
    rng = np.random.default_rng(0)
    x, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return [x, *(weight / math.sqrt(math.prod(weight.shape[1:])) for weight in weights)]


def _brograph(formula: Formula, shapes: list[Shape], threads: int) -> Run:
    import brograph as bg

    x, *weights = map(bg.asarray, _arrays(shapes))
    return partial(bg.compile(lambda x: formula(bg, x, *weights), bg.Spec(x.shape, "float32")), x)


def _torch(formula: Formula, shapes: list[Shape], threads: int) -> Run:
    torch = peers.torch_for_inference(threads)
    # Copied, so that they have the alignment of PyTorch's own allocator.
    return partial(formula, torch.nn.functional, *map(torch.tensor, _arrays(shapes)))


def _row(name: str, formula: Formula, shapes: list[Shape], work: Work | None = None) -> Row:
    sides: dict[str, Setup] = {OURS: partial(_brograph, formula, shapes), "torch": partial(_torch, formula, shapes)}
    return Row(name, lambda: sides, work=work)


PRODUCTS = [(128, 384, 1536), (512, 1024, 1024), (101, 389, 1531), (7, 769, 1001)]
MATRICES = [(128, 384), (1024, 1024), (333, 1001), (4099, 77)]

ROWS = [
    # The weights stay in cache between calls, so only the products set a limit.
    *(
        _row(f"linear-gelu/{m}x{k}x{n}", _linear_gelu, [(m, k), (n, k), (n,)], Work(2 * m * k * n))
        for m, k, n in PRODUCTS
    ),
    *(_row(f"layer-norm/{m}x{n}", _layer_norm, [(m, n), (n,), (n,)]) for m, n in MATRICES),
    *(_row(f"softmax/{m}x{n}", _softmax, [(m, n)]) for m, n in MATRICES),
    *(_row(f"elementwise/{m}x{n}", _chain, [(m, n), (n,), (n,)]) for m, n in MATRICES),
]
