"""Assigns named values to named states: all of them or, if one does not fit, none."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from brograph.ir import dtypes
from brograph.tensor.state import State, assign_together
from brograph.tensor.tensor import Tensor, asarray, realize

_MAX_LISTED = 8


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def restore(label: str, states: Mapping[str, State], values: Mapping[str, Any], strict: bool = True) -> Unmatched:
    """Arrays are copied, and converted to their state's dtype. A state with several names needs a value under one."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{label}: needs a dict of tensors, but got {type(values).__name__}")
    given = {state for name, state in states.items() if name in values}
    unmatched = Unmatched(
        [name for name, state in states.items() if state not in given], [name for name in values if name not in states]
    )
    problems = []
    if strict and unmatched.missing_keys:
        problems.append(f"missing {_listed([repr(name) for name in unmatched.missing_keys])}")
    if strict and unmatched.unexpected_keys:
        problems.append(f"unexpected {_listed([repr(name) for name in unmatched.unexpected_keys])}")
    tensors = {name: _tensor(label, name, values[name]) for name in states if name in values}
    misfits = [found for name, tensor in tensors.items() if (found := _misfit(name, states[name], tensor))]
    if problems or misfits:
        raise ValueError(f"{label}: {'; '.join([*problems, _listed(misfits)] if misfits else problems)}")
    converted = realize([asarray(tensor, dtype=states[name].dtype) for name, tensor in tensors.items()])
    assign_together([states[name] for name in tensors], converted)
    return unmatched


def _tensor(label: str, name: str, value: Any) -> Tensor:
    try:
        return asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label}: {name!r}: {error}") from None


def _misfit(name: str, state: State, tensor: Tensor) -> str | None:
    if tensor.shape != state.shape:
        return f"{name!r} must have shape {state.shape}, but has {tensor.shape}"
    if dtypes.kind_rank(tensor.dtype) != dtypes.kind_rank(state.dtype):
        return f"{name!r} must be {state.dtype}, but is {tensor.dtype}"
    return None


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
