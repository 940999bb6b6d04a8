"""Adam and AdamW."""

from collections.abc import Iterator, Sequence

from brograph.ir import build
from brograph.ir.node import Node, elementwise
from brograph.ops.layers.optim import (
    AdamScales,
    Beta,
    adam_change,
    adam_decay,
    adam_moments,
    adam_scales,
)
from brograph.ops.support.operands import TensorLike
from brograph.optim.base import Optimiser, Parameters, setting
from brograph.optim.groups import ParameterGroup
from brograph.tensor.state import State


class Adam(Optimiser):
    """`torch.optim.Adam`. The moments of 16-bit parameters are `float32`."""

    betas, eps = setting("betas"), setting("eps")

    def __init__(
        self,
        params: Parameters,
        lr: TensorLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, weight_decay=weight_decay, maximize=maximize, betas=betas, eps=eps)
        self._decoupled = decoupled_weight_decay
        self._first, self._second = self._zeros(), self._zeros()
        self._largest = self._zeros() if amsgrad else {}

    def _moments(self) -> dict[str, dict[str, State]]:
        return {"exp_avg": self._first, "exp_avg_sq": self._second, "max_exp_avg_sq": self._largest}

    def _updates(
        self, group: ParameterGroup, gradients: dict[str, Node], settings: dict[str, Node], steps: Node
    ) -> Iterator[tuple[State, Node]]:
        dtype = next(iter(gradients.values())).dtype
        lr, decay, eps = (build.convert(settings[name], dtype) for name in ("lr", "weight_decay", "eps"))
        betas = [Beta.of_node(build.reshape(build.narrow(settings["betas"], 0, n, 1), ()), dtype) for n in (0, 1)]
        scales = adam_scales(lr, steps, betas)
        for name, grad in gradients.items():
            param = build.widen(self._parameters[name].value._node)
            param, grad = adam_decay(param, grad, lr, decay, self._decoupled)
            m, v = adam_moments(grad, self._first[name].value._node, self._second[name].value._node, betas)
            yield self._first[name], m
            yield self._second[name], v
            if self._largest:
                v = elementwise("maximum", self._largest[name].value._node, v)
                yield self._largest[name], v
            own = AdamScales(*(self._own(name, scale) for scale in scales))
            yield self._parameters[name], param - adam_change(m, v, own, eps)


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam whose weight decay shrinks the parameter, and stays out of the moments."""

    def __init__(
        self,
        params: Parameters,
        lr: TensorLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
