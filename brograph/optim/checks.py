"""Checks the parameters and the gradients that an optimiser is given."""

from collections.abc import Mapping

from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node
from brograph.tensor.state import State


def checked_parameters(optimiser: str, params: Mapping[str, State]) -> dict[str, State]:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"{optimiser}: params must be a dict such as model.parameters(), but got {type(params).__name__}"
        )
    if not params:
        raise ValueError(f"{optimiser}: params is empty: is the whole model frozen?")
    first_names: dict[State, str] = {}
    for name, state in params.items():
        if not isinstance(state, State) or state.dtype not in dtypes.FLOATS:
            given = repr(state) if isinstance(state, State) else type(state).__name__
            raise TypeError(f"{optimiser}: the parameter {name!r} must be a float State, but got {given}")
        if first_names.setdefault(state, name) != name:
            raise ValueError(f"{optimiser}: {first_names[state]!r} and {name!r} are one parameter, so give it once")
    return dict(params)


def checked_gradients(op: str, params: Mapping[str, State], grads: Mapping[str, TensorLike]) -> dict[str, Node]:
    """Each in the dtype that its parameter is computed in."""
    if not isinstance(grads, Mapping):
        raise TypeError(f"{op}: takes a dict of gradients by parameter name, but got {type(grads).__name__}")
    if not grads:
        raise ValueError(f"{op}: got no gradients")
    gradients = {}
    for name, grad in grads.items():
        if name not in params:
            raise ValueError(f"{op}: got a gradient for {name!r}, which is not among this optimiser's parameters")
        state, what = params[name], f"the gradient of {name!r}"
        node = shaped_as(op, what, float_node(op, what, grad), state.shape)
        gradients[name] = build.convert(node, dtypes.computed_in(state.dtype))
    return gradients
