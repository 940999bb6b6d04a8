"""How a factorisation becomes a node: an eager call of NumPy's LAPACK, or compiled values with a gradient rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.bodies import Type, types_of
from brograph.ir.dtypes import DType
from brograph.ir.node import Array, Backward, Gradients, Node
from brograph.ir.primitives.composites import straight_through
from brograph.ir.primitives.custom import NamedRule, custom, custom_gradient, results_of
from brograph.ir.requirements import require_equal
from brograph.ops.array.complex import conj
from brograph.ops.support.broadcasting import restate
from brograph.ops.support.operands import TensorLike, as_node, float_dtype, require_rank
from brograph.tensor.tensor import Tensor


def as_matrices(op: str, x: TensorLike, is_square: bool = False) -> tuple[Node, DType]:
    """In the dtype to compute in, and the dtype of the results."""
    node = as_node(op, x)
    require_rank(op, "x", node, 2)
    if is_square:
        require_equal(node.shape[-2], node.shape[-1], f"{op}: needs square matrices, but got shape {node.shape}")
        node = restate(node, (*node.shape[:-1], node.shape[-2]))
    dtype = float_dtype(node.dtype)
    return build.convert(node, dtypes.computed_in(dtype)), dtype


def real_dtype(dtype: DType) -> DType:
    return dtypes.float32 if dtype == dtypes.complex64 else dtype


def adjoint(x: Tensor) -> Tensor:
    return conj(x.mT)


@dataclass(frozen=True)
class Gradient:
    """A gradient rule on tensors: `rule(cotangents, results, operands)`, where a cotangent of zeros is None.

    The results are computed again by `again`, if the node has no values of its own.
    """

    rule: Callable[..., Sequence[Tensor]]
    again: Callable[..., Sequence[Node]] | None = None

    def __call__(self, step: Backward) -> Gradients:
        results = results_of(step.result) if self.again is None else self.again(*step.operands)
        given = ([each and Tensor(each) for each in nodes] for nodes in (step.cotangents, results, step.operands))
        return [restate(each._node, x.shape) for each, x in zip(self.rule(*given), step.operands, strict=True)]


@dataclass(frozen=True)
class _Routine:
    """Gives NaN for the matrices that NumPy refuses, as the compiled code does, and leaves the others their results."""

    function: Callable[..., Any]

    def __call__(self, matrices: Array, *others: Array) -> list[Array]:
        is_usable = np.asarray(np.isfinite(matrices).all((-2, -1)))
        try:
            return self._of_usable(is_usable, matrices, others)
        except np.linalg.LinAlgError:
            for place in np.ndindex(is_usable.shape):
                try:
                    self._of_usable(is_usable[(*place, ...)], matrices[place], [each[place] for each in others])
                except np.linalg.LinAlgError:
                    is_usable[place] = False
            return self._of_usable(is_usable, matrices, others)

    def _of_usable(self, is_usable: Array, matrices: Array, others: Sequence[Array]) -> list[Array]:
        if not is_usable.all():
            matrices = np.where(
                is_usable[..., None, None], matrices, np.eye(*matrices.shape[-2:], dtype=matrices.dtype)
            )
        with np.errstate(all="ignore"):
            returned = self.function(matrices, *others)
        results = [np.asarray(each) for each in (returned if isinstance(returned, tuple) else [returned])]
        for result in results:
            result[~is_usable] = np.nan
        return results


def lapack(
    op: str, function: Callable[..., Any], operands: Sequence[Node], types: Sequence[Type], rule: Callable[..., Any]
) -> list[Node]:
    """The results of a function of `numpy.linalg`, for operands with the same leading axes."""
    attributes = {"function": _Routine(function), "results": tuple(types), "gradient": Gradient(rule)}
    return results_of(custom(*operands, label=op, takes_batches=True, **attributes))


def with_rule(
    op: str, compute: Callable[..., Sequence[Node]], operands: Sequence[Node], rule: Callable[..., Any]
) -> list[Node]:
    """What `compute` builds from the operands, with a gradient that does not follow its steps."""
    values, named = compute(*operands), NamedRule(op)
    named.apply = Gradient(rule, lambda *others: with_rule(op, compute, others, rule))
    ruled = results_of(custom_gradient(*operands, rule=named, results=types_of(values)))
    return list(map(straight_through, ruled, values))
