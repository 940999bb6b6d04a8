"""Limits the size of a step's gradients."""

import functools
import math

from brograph.ir import build
from brograph.ir.primitives import composites
from brograph.ops.array import elementwise, reductions
from brograph.ops.layers.optim import as_non_negative
from brograph.ops.support.arguments import as_float
from brograph.ops.support.operands import float_node
from brograph.tensor import trees
from brograph.tensor.tensor import Tensor
from brograph.tensor.trees import Tree

_OP = "clip_grad_norm"


def clip_grad_norm(grads: Tree, max_norm: float, norm_type: float = 2.0) -> tuple[Tree, Tensor]:
    """`grads`, scaled so that their joint norm is at most `max_norm`, and that norm before scaling.

    The arithmetic is that of `torch.nn.utils.clip_grad_norm_`. `norm_type` may be `math.inf`.
    """
    limit, order = as_non_negative(_OP, "max_norm", max_norm), as_float(_OP, "norm_type", norm_type)
    if not order > 0:
        raise ValueError(f"{_OP}: norm_type must be positive, but got {order}")
    nodes = [float_node(_OP, "each gradient", grad) for grad in trees.leaves(grads)]
    if not nodes:
        raise ValueError(f"{_OP}: got no gradients")
    wide = [Tensor(build.widen(node)) for node in nodes]
    norm = _joint_norm(wide, order)
    scale = elementwise.minimum(limit / (norm + 1e-6), 1.0)
    scaled = ((grad * scale).astype(node.dtype) for grad, node in zip(wide, nodes, strict=True))
    return trees.filled(grads, scaled.__next__), norm


def _joint_norm(tensors: list[Tensor], order: float) -> Tensor:
    if order == math.inf:
        return functools.reduce(elementwise.maximum, (reductions.max(abs(x)) for x in tensors))
    total = functools.reduce(
        elementwise.add, (reductions.sum(x * x if order == 2 else abs(x) ** order) for x in tensors)
    )
    return Tensor(composites.root(total._node, order))
