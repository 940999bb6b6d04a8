"""Numbers that are read from tensors, assertions, branches and loops."""

from collections.abc import Sequence
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import is_float
from brograph.torch.registry import Call, converts


@converts("_local_scalar_dense", "item")
def item(x: Tensor) -> Any:
    """A float stays a 0-d tensor."""
    if x.dtype == bg.complex64:
        raise NotImplementedError("it reads a complex number")
    return x.reshape(()).astype(bg.float64) if is_float(x.dtype) else bg.measure(x.reshape(()).astype(bg.int64))


# What these say is in the graph's types and other assertions.
converts("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")(lambda *_, **__: None)
converts("_assert_scalar")(lambda _, message, *, call: call.require(call.fakes[0], message))


@converts("_assert_async")
def assert_true(x: Tensor, message: str = "expected a true value", *, call: Call) -> None:
    holds = x.astype(bg.bool)
    call.keep(call.checked(holds, holds, message))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(each, Tensor) for each in values):
        raise NotImplementedError("it carries a number")
    return list(values)


@converts("higher_order::cond")
def cond(condition: Any, chosen: Any, otherwise: Any, operands: Sequence[Any], *, call: Call) -> list[Tensor]:
    def branch(module: Any) -> Any:
        return lambda: _tensors(call.run(module, operands))

    return bg.cond(bg.asarray(condition).reshape(()).astype(bg.bool), branch(chosen), branch(otherwise))


@converts("higher_order::while_loop")
def while_loop(test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any], *, call: Call) -> list[Tensor]:
    def goes_on(values: list[Tensor]) -> Tensor:
        truth = call.run(test, [*values, *others])
        return bg.asarray(truth[0] if isinstance(truth, tuple | list) else truth).reshape(()).astype(bg.bool)

    return bg.while_loop(goes_on, lambda values: _tensors(call.run(body, [*values, *others])), _tensors(carried))


converts("higher_order::invoke_subgraph")(lambda module, _name, *operands, call: call.run(module, operands))
