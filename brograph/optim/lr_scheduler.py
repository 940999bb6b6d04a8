"""Schedules of the learning rate, with PyTorch's names and arguments. `step()` also works inside a compiled step.

A rate is a function of the count of steps, and of the rates that the optimiser had when it got its first schedule.
Several schedules of one optimiser apply one after the other. Their counts are in its `state_dict` and checkpoints.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from brograph.ir import dtypes
from brograph.ops.array.elementwise import clip, cos, pow, where
from brograph.ops.layers.optim import as_non_negative
from brograph.ops.support.arguments import as_int
from brograph.optim.base import Optimiser, assign
from brograph.tensor.restore import restore
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "SequentialLR",
    "StepLR",
]


class _Schedule(abc.ABC):
    def __init__(self, optimizer: Optimiser) -> None:
        """It comes last in a subclass's own, since it sets the first rates."""
        if not isinstance(optimizer, Optimiser):
            raise TypeError(f"{type(self).__name__}: takes an optimiser first, but got {type(optimizer).__name__}")
        self.optimizer, self._count = optimizer, State(0, name="schedule")
        if not optimizer._first_rates:
            optimizer._first_rates = tuple(group["lr"] for group in optimizer.param_groups)
        self._move_to(self._count.value, (*optimizer._schedules, self))
        optimizer._schedules = (*optimizer._schedules, self)

    @property
    def last_epoch(self) -> Any:
        """How often `step` has been called: an int, or while tracing a 0-d tensor."""
        return self._count.value.item() if active_trace() is None else self._count.value

    def step(self) -> None:
        """Counts one step or epoch, and sets the rate of each of the optimiser's groups."""
        if self not in self.optimizer._schedules:
            raise RuntimeError(f"{type(self).__name__}: it is part of a SequentialLR, so call step() on that")
        self._move_to(self._count.value + 1, self.optimizer._schedules)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Tensor]:
        return {"last_epoch": self._count.value}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore(f"{type(self).__name__}.load_state_dict", {"last_epoch": self._count}, state_dict)
        self._move_to(self._count.value, self.optimizer._schedules)

    def _move_to(self, count: Tensor, schedules: Sequence["_Schedule"]) -> None:
        updates = {self._count: count._node}
        for number, group in enumerate(self.optimizer.param_groups):
            rate = asarray(self.optimizer._first_rates[number], dtype=dtypes.float64)
            for each in schedules:
                rate = each._rate(rate, (count if each is self else each._count.value).astype(dtypes.float64), number)
            updates[group._states["lr"]] = rate._node
        assign(updates)

    def _positive(self, name: str, value: int) -> int:
        if as_int(type(self).__name__, name, value) < 1:
            raise ValueError(f"{type(self).__name__}: {name} must be at least 1, but got {value}")
        return value

    @abc.abstractmethod
    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        """What becomes of a group's `rate` after so many `steps`. Both are `float64`."""


class LambdaLR(_Schedule):
    """Multiplies by `lr_lambda(steps)`, or by one such function for each group.

    Inside a traced function `steps` is a 0-d tensor, so use `bg.where` and `bg.minimum` in the place of `if` and `min`.
    """

    def __init__(self, optimizer: Optimiser, lr_lambda: Callable[[Any], Any] | Sequence[Callable[[Any], Any]]) -> None:
        count = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != count:
            raise ValueError(f"LambdaLR: needs a function for each of {count} groups, but got {len(self.lr_lambdas)}")
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        return rate * self.lr_lambdas[group](int(steps) if active_trace() is None else steps)


class StepLR(_Schedule):
    """Multiplies by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimiser, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = self._positive("step_size", step_size), as_non_negative("StepLR", "gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        return rate * pow(self.gamma, steps // self.step_size)


class MultiStepLR(_Schedule):
    """Multiplies by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimiser, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones = [as_int("MultiStepLR", "a milestone", each) for each in milestones]
        self.gamma = as_non_negative("MultiStepLR", "gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        for milestone in self.milestones:
            rate = where(steps >= milestone, rate * self.gamma, rate)
        return rate


class ExponentialLR(_Schedule):
    """Multiplies by `gamma` at every step."""

    def __init__(self, optimizer: Optimiser, gamma: float) -> None:
        self.gamma = as_non_negative("ExponentialLR", "gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        return rate * pow(self.gamma, steps)


class ConstantLR(_Schedule):
    """Multiplies by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimiser, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor = as_non_negative("ConstantLR", "factor", factor)
        self.total_iters = as_int("ConstantLR", "total_iters", total_iters)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        return where(steps < self.total_iters, rate * self.factor, rate)


class LinearLR(_Schedule):
    """Multiplies by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps, as in a warm-up."""

    def __init__(
        self, optimizer: Optimiser, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor = as_non_negative("LinearLR", "start_factor", start_factor)
        self.end_factor = as_non_negative("LinearLR", "end_factor", end_factor)
        self.total_iters = self._positive("total_iters", total_iters)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        progress = clip(steps / self.total_iters, max=1)
        return rate * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class CosineAnnealingLR(_Schedule):
    """Goes down to `eta_min` along half a period of a cosine, in `T_max` steps, and then up again."""

    def __init__(self, optimizer: Optimiser, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = self._positive("T_max", T_max)
        self.eta_min = as_non_negative("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        return self.eta_min + (rate - self.eta_min) * (1 + cos(steps * (math.pi / self.T_max))) / 2


class SequentialLR(_Schedule):
    """Follows each of `schedulers` in turn, and changes to the next at each of the `milestones`."""

    def __init__(self, optimizer: Optimiser, schedulers: Sequence[_Schedule], milestones: Sequence[int]) -> None:
        self.schedulers = list(schedulers)
        self.milestones = [as_int("SequentialLR", "a milestone", each) for each in milestones]
        if any(getattr(each, "optimizer", None) is not optimizer for each in self.schedulers):
            raise ValueError("SequentialLR: its schedulers must all be of the same optimiser")
        is_ascending = all(first <= second for first, second in itertools.pairwise([0, *self.milestones]))
        if len(self.milestones) != len(self.schedulers) - 1 or not is_ascending:
            raise ValueError(
                f"SequentialLR: needs an ascending milestone between each two schedulers, but got {milestones}"
            )
        optimizer._schedules = tuple(each for each in optimizer._schedules if each not in self.schedulers)
        super().__init__(optimizer)

    def _rate(self, rate: Tensor, steps: Tensor, group: int) -> Tensor:
        result = rate
        for start, each in zip([0, *self.milestones], self.schedulers, strict=True):
            result = where(steps >= start, each._rate(rate, clip(steps - start, min=0), group), result)
        return result
