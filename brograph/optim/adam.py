"""Adam and AdamW."""

from collections.abc import Iterator, Mapping, Sequence

from brograph.ir import build
from brograph.ir.node import Node, elementwise
from brograph.ops.layers.optim import (
    AdamScales,
    adam_change,
    adam_decay,
    adam_moments,
    adam_scales,
    as_betas,
    as_non_negative,
)
from brograph.ops.support.operands import TensorLike
from brograph.optim.base import Optimiser
from brograph.tensor.state import State


class Adam(Optimiser):
    """`torch.optim.Adam`, over a dict of parameters. The moments of 16-bit parameters are `float32`."""

    _options = (*Optimiser._options, "betas", "eps")

    def __init__(
        self,
        params: Mapping[str, State],
        lr: TensorLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay, maximize)
        self.betas, self.eps = as_betas(self._name, betas), as_non_negative(self._name, "eps", eps)
        self._decoupled = decoupled_weight_decay
        self._first, self._second = self._zeros(), self._zeros()
        self._largest = self._zeros() if amsgrad else {}

    def _moments(self) -> dict[str, dict[str, State]]:
        return {"exp_avg": self._first, "exp_avg_sq": self._second, "max_exp_avg_sq": self._largest}

    def _updates(self, gradients: dict[str, Node], lr: Node, steps: Node) -> Iterator[tuple[State, Node]]:
        betas = as_betas(self._name, self.betas)
        rates = {grad.dtype: build.convert(lr, grad.dtype) for grad in gradients.values()}
        scales = {dtype: adam_scales(rate, steps, betas) for dtype, rate in rates.items()}
        for name, grad in gradients.items():
            param = build.widen(self._parameters[name].value._node)
            param, grad = adam_decay(param, grad, rates[grad.dtype], self.weight_decay, self._decoupled)
            m, v = adam_moments(grad, self._first[name].value._node, self._second[name].value._node, betas)
            yield self._first[name], m
            yield self._second[name], v
            if self._largest:
                v = elementwise("maximum", self._largest[name].value._node, v)
                yield self._largest[name], v
            own = AdamScales(*(self._own(name, scale) for scale in scales[grad.dtype]))
            yield self._parameters[name], param - adam_change(m, v, own, self.eps)


class AdamW(Adam):
    """`torch.optim.AdamW`: Adam whose weight decay shrinks the parameter, and stays out of the moments."""

    def __init__(
        self,
        params: Mapping[str, State],
        lr: TensorLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
