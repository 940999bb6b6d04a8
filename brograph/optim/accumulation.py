"""Adds up the gradients of several small batches, for one step of an optimiser."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import full
from brograph.ops.support.operands import TensorLike, parameter
from brograph.optim.base import assign, zeros_for
from brograph.optim.checks import checked_gradients, checked_parameters
from brograph.tensor.restore import restore
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State, values_of
from brograph.tensor.tensor import Tensor


class Accumulator:
    """Holds a sum of gradients for each of a dict of parameters. Its methods work inside `jit`, and in `cond`."""

    def __init__(self, params: Mapping[str, State]) -> None:
        self._sums = zeros_for(checked_parameters("Accumulator", params))
        self._weight, self._count = State(np.zeros((), np.float64), name="weight"), State(0, name="count")

    @property
    def count(self) -> Any:
        """How many batches have been added since `take`: an int, or while tracing a 0-d tensor."""
        return self._count.value.item() if active_trace() is None else self._count.value

    def add(self, grads: Mapping[str, TensorLike], weight: TensorLike = 1.0) -> None:
        """If the batches differ in size, `weight` is the number of examples or tokens that `grads` is the mean of."""
        op = "Accumulator.add"
        share = parameter(op, "weight", weight, dtypes.float64)
        sums = {
            self._sums[name]: self._sums[name].value._node + grad * build.convert(share, grad.dtype)
            for name, grad in checked_gradients(op, self._sums, grads).items()
        }
        assign(sums | {self._weight: self._weight.value._node + share, self._count: self._count.value._node + 1})

    def take(self) -> dict[str, Tensor]:
        """The weighted mean of what has been added, or zeros if nothing has. It then starts anew."""
        weight = self._weight.value._node
        scale = build.where(build.convert(weight, dtypes.bool_), 1 / weight, 0)
        means = {
            name: Tensor(state.value._node * build.convert(scale, state.dtype)) for name, state in self._sums.items()
        }
        assign({state: full(0, state.shape, state.dtype) for state in self._states().values()})
        return means

    def state_dict(self) -> dict[str, Tensor]:
        return values_of(self._states())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore("Accumulator.load_state_dict", self._states(), state_dict)

    def _states(self) -> dict[str, State]:
        return {
            "weight": self._weight,
            "count": self._count,
            **{f"{name}.sum": each for name, each in self._sums.items()},
        }
