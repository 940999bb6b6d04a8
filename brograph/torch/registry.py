"""The table of converters, from ATen's ops to brograph's public ones.

A converter takes an op's arguments as its schema lists them, with the defaults filled in, and with a `Tensor` for a
tensor and a `Dim` for a symbolic int. It may ask for the `Call`. Its results are converted to the dtypes that PyTorch
gives them. If it raises, PyTorch's decomposition of the op is tried, and then PyTorch itself.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

import brograph as bg

Function = TypeVar("Function", bound=Callable[..., Any])

# What PyTorch has settled by the time that it knows the results' types.
_SETTLED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "implicit"}


class Call(Protocol):
    """What a converter may ask about its op."""

    # The arguments and the result as PyTorch traced them.
    fakes: Sequence[Any]
    fake: Any

    @property
    def dtype(self) -> Any:
        """That of the first result."""

    @property
    def shape(self) -> tuple[Any, ...]: ...

    def shape_of(self, fake: torch.Tensor) -> tuple[Any, ...]: ...

    def length_of(self, length: Any) -> Any:
        """A traced length as an int or a `Dim`."""

    def dtype_of(self, dtype: torch.dtype) -> Any: ...

    def hint(self, length: Any) -> int:
        """A traced length's value in the example."""

    def checked(self, value: bg.Tensor, valid: bg.Tensor, problem: str, limit: Any = 0) -> bg.Tensor:
        """`int64` values that raise if one is not valid. `problem` may have {value} and {limit}."""

    def keep(self, value: bg.Tensor) -> None:
        """Has it computed, for its checks, though nothing uses it."""

    def require(self, truth: Any, message: str) -> None:
        """Has each call check a traced bool."""

    def key(self) -> bg.Tensor:
        """For random numbers, different for each op and each call."""

    def storage(self) -> tuple[bg.Tensor, Any]:
        """The memory that the first operand lies in, as a line, and the offset of that line's first element."""

    def run(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> Any:
        """A branch or a body."""


class Converter(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]

    def __call__(self, call: Call, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        given = {name: each for name, each in options.items() if name in self.keywords or not _is_settled(name, each)}
        return self.function(*arguments, **given, **({"call": call} if "call" in self.keywords else {}))


def _is_settled(name: str, value: Any) -> bool:
    return name in _SETTLED or value is None


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Function], Function]:
    """A name is that of an op with all its overloads, or of one: "add", "max.dim" or "prims::iota"."""

    def register(function: Function) -> Function:
        keywords = frozenset(inspect.signature(function, follow_wrapped=False).parameters)
        CONVERTERS.update(dict.fromkeys(names, Converter(function, keywords)))
        return function

    return register


@functools.cache
def converter_for(op: Any) -> Converter | None:
    if not isinstance(op, torch._ops.OpOverload):
        return CONVERTERS.get(f"higher_order::{op.name()}") if isinstance(op, torch._ops.HigherOrderOperator) else None
    name = op._schema.name.removeprefix("aten::")
    return CONVERTERS.get(f"{name}.{op._overloadname}") or CONVERTERS.get(name)


def by_schema(op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument of an op, and those by keyword that were given."""
    positional, named = list(arguments), dict(options)
    for parameter in op._schema.arguments[len(positional) :] if isinstance(op, torch._ops.OpOverload) else ():
        if not parameter.kwarg_only:
            positional.append(named.pop(parameter.name, parameter.default_value))
    return positional, named
