"""Runs an op that has no converter in PyTorch, between two compiled parts."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import brograph as bg
from brograph.torch import memory
from brograph.torch.decompositions import is_traced
from brograph.torch.lengths import SCALAR_DTYPES, Lengths

_TOKEN = bg.Spec((), bg.int64)
_tickets = itertools.count()
# The results of ops whose lengths are being measured.
_waiting: dict[int, list[Any]] = {}


def in_pytorch(node: torch.fx.Node, values: Any, fakes: Any, lengths: Lengths, token: bg.Tensor) -> tuple[Any, Any]:
    """The node's results, and a token that follows them. It runs after what `token` follows.

    `values` and `fakes` are its arguments and options.
    """
    op, (leaves, structure) = node.target, pytree.tree_flatten(fakes)
    kinds = [type(leaf) if is_traced(leaf) else None for leaf in leaves]
    given = structure.flatten_up_to(values)
    operands = [
        each if isinstance(each, bg.Tensor) else bg.asarray(each, dtype=SCALAR_DTYPES[kind])
        for each, kind in zip(given, kinds, strict=True)
        if kind
    ]
    fixed = [None if kind else each for each, kind in zip(given, kinds, strict=True)]
    results, result_structure = pytree.tree_flatten(node.meta.get("val"))
    # PyTorch may trace a result that was not asked for with another shape than it gives.
    unused = _unused(node) if result_structure.num_children == len(results) else set()
    results = [None if number in unused else each for number, each in enumerate(results)]
    wanted = [number for number, each in enumerate(results) if is_traced(each)]
    dtypes = [SCALAR_DTYPES.get(type(results[n])) or memory.DTYPES[results[n].dtype] for n in wanted]

    def compute(arrays: Sequence[Any]) -> list[Any]:
        remaining = iter(arrays)
        filled = [_operand(next(remaining), kind) if kind else each for kind, each in zip(kinds, fixed, strict=True)]
        arguments, options = pytree.tree_unflatten(filled, structure)
        with torch.no_grad(), torch._C._DisableAutocast():
            found = pytree.tree_leaves(op(*arguments, **options))
        return [_array(found[number], dtype) for number, dtype in zip(wanted, dtypes, strict=True)]

    shapes = [getattr(results[number], "shape", ()) for number in wanted]
    if not all(lengths.knows(length) for shape in shapes for length in shape):
        token, operands, compute = _measured(op, compute, token, operands, shapes, lengths)
    specs = [bg.Spec(tuple(map(lengths.of, shape)), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def run(token: Any, *arrays: Any) -> tuple[Any, ...]:
        return token, *compute(arrays)

    run.__name__ = str(op)
    token, *found = bg.custom_op(run, lambda *_: (_TOKEN, *specs))(token, *operands)
    for number, value in zip(wanted, found, strict=True):
        is_length = isinstance(results[number], torch.SymInt | torch.SymBool)
        results[number] = bg.measure(value.astype(bg.int64)) if is_length else value
    return pytree.tree_unflatten(results, result_structure), token


def _unused(node: torch.fx.Node) -> set[int]:
    """The positions of those results that nothing reads."""
    fakes = node.meta.get("val")
    if not isinstance(fakes, tuple | list) or any(user.target is not operator.getitem for user in node.users):
        return set()
    used = {user.args[1] for user in node.users if user.users}
    return set(range(len(fakes))) - used


def _measured(
    op: Any, compute: Callable[..., Any], token: bg.Tensor, operands: list[Any], shapes: list[Any], lengths: Lengths
) -> tuple[bg.Tensor, list[bg.Tensor], Callable[..., list[Any]]]:
    """Runs the op for its results' lengths. Gives what a second step takes to fetch the results themselves."""
    every, traced = [length for shape in shapes for length in shape], ", ".join(str(tuple(each)) for each in shapes)

    def measure(_: Any, *arrays: Any) -> tuple[Any, Any]:
        results = compute(arrays)
        if [each.ndim for each in results] != list(map(len, shapes)):
            raise RuntimeError(f"PyTorch traced {op} with results of the shapes {traced}, but they have other ranks")
        _waiting[(ticket := next(_tickets))] = results
        return np.int64(ticket), np.array([length for each in results for length in each.shape], np.int64)

    ticket, found = bg.custom_op(measure, lambda *_: (_TOKEN, bg.Spec((len(every),), bg.int64)))(token, *operands)
    for number, length in enumerate(every):
        if not lengths.knows(length):
            lengths.learn(length, bg.measure(bg.maximum(found[number], 0)))
    return ticket, [ticket], lambda arrays: _waiting.pop(int(arrays[0]))


def _operand(array: Any, kind: type) -> Any:
    return array.item() if kind in SCALAR_DTYPES else memory.copied(array)


def _array(result: Any, dtype: Any) -> Any:
    return memory.owned(result) if isinstance(result, torch.Tensor) else np.array(result, dtype)
