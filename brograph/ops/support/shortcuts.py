"""The usual case of an op that is one primitive: `float32` tensors of one shape, and small Python numbers.

On small tensors an op's time is that of its Python calls, so each of these is written out as a single one.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from brograph.ir.dtypes import float32
from brograph.ir.node import NO_ATTRIBUTES, OWN_FILES, Float, Node, Primitive, blamed, next_serial, user_line
from brograph.ir.primitives.leaves import Full, full_
from brograph.tensor.backlog import watched
from brograph.tensor.lazy import pace
from brograph.tensor.tensor import Tensor

_Op = TypeVar("_Op", bound=Callable[..., Any])
# A float holds these exactly.
_LARGEST_INT = 2**53
_new, _new_tuple, _frame, _blamed = object.__new__, tuple.__new__, sys._getframe, blamed.get


def unary_shortcut(primitive: Primitive) -> Callable[[_Op], _Op]:
    def decorate(general: _Op) -> Any:
        @functools.wraps(general)
        def op(x: Any) -> Any:
            if type(x) is Tensor and type(node := x._value) is Node and node.dtype is float32:
                return _result(primitive, (node,), node)
            return general(x)

        return op

    return decorate


def binary_shortcut(primitive: Primitive, reflected: bool = False) -> Callable[[_Op], _Op]:
    def decorate(general: _Op) -> Any:
        @functools.wraps(general)
        def op(x1: Any, x2: Any, /) -> Any:
            if type(x1) is not Tensor or type(first := x1._value) is not Node or first.dtype is not float32:
                return general(x1, x2)
            kind = type(x2)
            if kind is Tensor:
                second = x2._value
                if type(second) is not Node or second.dtype is not float32 or second.shape != first.shape:
                    return general(x1, x2)
            elif kind is float or (kind is int and -_LARGEST_INT < x2 < _LARGEST_INT):
                second = _new(Node)
                second.primitive, second.operands, second.source = full_, (), None
                second.shape, second.dtype, second.serial = first.shape, float32, next_serial()
                second.attributes = _new_tuple(Full, (Float(x2), first.shape, float32))
            else:
                return general(x1, x2)
            return _result(primitive, (second, first) if reflected else (first, second), first)

        return op

    return decorate


def _result(primitive: Primitive, operands: tuple[Node, ...], like: Node) -> Tensor:
    node, tensor = _new(Node), _new(Tensor)
    node.primitive, node.operands, node.attributes = primitive, operands, NO_ATTRIBUTES
    node.shape, node.dtype, tensor._value = like.shape, float32, node
    node.serial = serial = next_serial()
    if (source := _blamed()) is None:
        try:
            caller = _frame(2)
            file = caller.f_code.co_filename
            source = user_line() if file.startswith(OWN_FILES) else (file, caller.f_lineno)
        except ValueError:  # A thread may start with the op itself.
            pass
    node.source = source
    return tensor if serial < pace.watch_from else watched(tensor)
