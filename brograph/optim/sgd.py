"""Stochastic gradient descent."""

from collections.abc import Iterator

from brograph.ir import build
from brograph.ir.node import Node
from brograph.ops.layers.optim import with_decay
from brograph.ops.support.operands import TensorLike
from brograph.optim.base import Optimiser, Parameters, setting
from brograph.optim.groups import ParameterGroup
from brograph.tensor.state import State


class SGD(Optimiser):
    """`torch.optim.SGD`. Until it has a momentum it keeps no velocity."""

    momentum, dampening, nesterov = setting("momentum"), setting("dampening"), setting("nesterov")

    def __init__(
        self,
        params: Parameters,
        lr: TensorLike = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr=lr, weight_decay=weight_decay, maximize=maximize, **own)
        for group in self.param_groups:
            if group["nesterov"] and (not group["momentum"] or group["dampening"]):
                given = f"{group['momentum']} and {group['dampening']}"
                raise ValueError(f"SGD: nesterov needs a momentum and no dampening, but got {given}")
        self._velocities = self._zeros()

    def _moments(self) -> dict[str, dict[str, State]]:
        moving = (name for group in self.param_groups if group._had_momentum for name in group["params"])
        return {"momentum_buffer": {name: self._velocities[name] for name in moving}}

    def _updates(
        self, group: ParameterGroup, gradients: dict[str, Node], settings: dict[str, Node], steps: Node
    ) -> Iterator[tuple[State, Node]]:
        dtype = next(iter(gradients.values())).dtype
        lr, decay, momentum = (build.convert(settings[name], dtype) for name in ("lr", "weight_decay", "momentum"))
        undamped, is_moving = build.convert(1 - settings["dampening"], dtype), settings["momentum"] > 0
        for name, grad in gradients.items():
            param = build.widen(self._parameters[name].value._node)
            change = grad = with_decay(grad, param, decay)
            if group._had_momentum:
                old = self._velocities[name].value._node
                # The first step's gradient is not dampened.
                velocity = old * momentum + grad * build.where(self._own(name, steps) > 1, undamped, 1)
                yield self._velocities[name], build.where(is_moving, velocity, old)
                change = build.where(settings["nesterov"] | ~is_moving, grad + velocity * momentum, velocity)
            yield self._parameters[name], param - lr * change
