"""Stochastic gradient descent."""

from collections.abc import Iterator, Mapping

from brograph.ir import build
from brograph.ir.node import Node
from brograph.ops.layers.optim import as_non_negative, with_decay
from brograph.ops.support.arguments import as_float
from brograph.ops.support.operands import TensorLike
from brograph.optim.base import Optimiser
from brograph.tensor.state import State


class SGD(Optimiser):
    """`torch.optim.SGD`, over a dict of parameters. Without momentum it keeps no velocity."""

    _options = (*Optimiser._options, "momentum", "dampening", "nesterov")

    def __init__(
        self,
        params: Mapping[str, State],
        lr: TensorLike = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay, maximize)
        self.momentum = as_non_negative("SGD", "momentum", momentum)
        self.dampening, self.nesterov = as_float("SGD", "dampening", dampening), bool(nesterov)
        if nesterov and (not momentum or dampening):
            raise ValueError(f"SGD: nesterov needs a momentum and no dampening, but got {momentum} and {dampening}")
        self._velocities = self._zeros()

    def _moments(self) -> dict[str, dict[str, State]]:
        return {"momentum_buffer": self._velocities} if self.momentum else {}

    def _updates(self, gradients: dict[str, Node], lr: Node, steps: Node) -> Iterator[tuple[State, Node]]:
        for name, grad in gradients.items():
            param = build.widen(self._parameters[name].value._node)
            change = grad = with_decay(grad, param, self.weight_decay)
            if self.momentum:
                # The first step's gradient is not dampened.
                added = build.where(self._own(name, steps) > 1, grad * (1 - self.dampening), grad)
                velocity = self._velocities[name].value._node * self.momentum + (added if self.dampening else grad)
                yield self._velocities[name], velocity
                change = grad + velocity * self.momentum if self.nesterov else velocity
            yield self._parameters[name], param - build.convert(lr, grad.dtype) * change
