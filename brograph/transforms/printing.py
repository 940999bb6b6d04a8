"""Prints values when they are computed. A state passes from each print to the next, which keeps them, and in order."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from brograph.ir import dtypes
from brograph.ir.buffer import aligned_empty
from brograph.ir.node import Array
from brograph.ir.primitives.custom import custom, result
from brograph.tensor import trees
from brograph.tensor.dim import Dim
from brograph.tensor.entropy import Unkept
from brograph.tensor.stack import active_trace
from brograph.tensor.state import State
from brograph.tensor.tensor import Tensor, asarray
from brograph.tensor.trees import Tree


class _Printed(Unkept):
    name = "printed"

    def _current(self) -> Tensor:
        count = aligned_empty((), dtypes.int64)
        count[...] = 0
        return Tensor(count)

    def __setattr__(self, name: str, value: Any) -> None:
        # Nothing will read it, so outside any trace this is the moment to print.
        super().__setattr__(name, value.realize() if name == "value" and active_trace() is None else value)


_PRINTED: State = _Printed()
_VALUE = object()


def debug_print(format: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `format.format(*args, **kwargs)` with the values that tensors have when it runs.

    That is at every call of a jitted function, every step of a loop, and for every example of a `vmap`, in order.
    """
    if not isinstance(format, str):
        raise TypeError(f"debug_print: the first argument must be a format string, but got {type(format).__name__}")
    tensors = [asarray(leaf) for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Tensor | Dim)]
    rest = trees.map_with_paths(lambda _, leaf: _VALUE if isinstance(leaf, Tensor | Dim) else leaf, (args, kwargs))
    function, types = functools.partial(_printed, format, rest), (((), dtypes.int64),)
    node = custom(
        _PRINTED.value._node, *(each._node for each in tensors), label="debug_print", function=function, results=types
    )
    _PRINTED.value = Tensor(result(node, position=0))


def _printed(format: str, rest: Tree, count: Array, *values: Array) -> Sequence[Array]:
    # A 0-d array takes no format specification, and the 16-bit floats print oddly.
    shown = (np.asarray(value, dtypes.computed_in(value.dtype))[()] for value in values)
    args, kwargs = trees.map_with_paths(lambda _, leaf: next(shown) if leaf is _VALUE else leaf, rest)
    print(format.format(*args, **kwargs), flush=True)
    return [count + 1]
