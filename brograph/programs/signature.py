"""Matches the arguments of a call to a program's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from brograph.ir.lengths import Length
from brograph.ir.node import Array, Node
from brograph.ir.requirements import require_equal
from brograph.tensor import trees
from brograph.tensor.dim import wrap_length
from brograph.tensor.spec import Spec
from brograph.tensor.trees import Tree


class Signature:
    """`parameters` has a tree of named specs for each of a function's parameters, in order."""

    def __init__(self, parameters: dict[str, Tree]) -> None:
        self.parameters = parameters
        self.inputs: tuple[Spec, ...] = tuple(trees.leaves(parameters))
        self._names = dict.fromkeys(str(spec.name) for spec in self.inputs)

    def flatten(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """A value for each input. A tree may be given whole, or else leaf by leaf."""
        if not positional and named.keys() == self._names.keys():
            return [named[name] for name in self._names]
        flat = not any(value is None or isinstance(value, (*trees.BRANCHES, Mapping)) for value in positional)
        if flat and not named and len(positional) == len(self.inputs):
            return list(positional)
        if len(positional) > len(self.parameters):
            raise TypeError(f"program: takes {_listed(self.parameters)}, but got {len(positional)} arguments")
        given: dict[str, Any] = {}
        for (name, specs), value in zip(self.parameters.items(), positional, strict=False):
            _match(specs, value, name, given)
        for name, value in named.items():
            if name in self._names:
                _give(name, value, given)
            elif name in self.parameters:
                _match(self.parameters[name], value, name, given)
            else:
                raise TypeError(f"program: has no input {name!r}: it takes {_listed(self._names)}")
        if missing := [name for name in self._names if name not in given]:
            raise TypeError(f"program: got no value for {_listed(missing)}")
        return [given[name] for name in self._names]

    def symbols(self, values: Sequence[Array | Node]) -> dict[str, Any]:
        """The symbolic lengths that `values` imply. Raises if their types are not those of the inputs."""
        found: dict[str, Length] = {}
        sources: dict[str, str | None] = {}
        for spec, value in zip(self.inputs, values, strict=True):
            label = f"program: input {spec.name!r}"
            if value.dtype != spec.dtype:
                raise TypeError(f"{label} must be {spec.dtype}, but got {value.dtype}")
            rule = f"{label} must have shape {spec.shape}, but got {tuple(map(wrap_length, value.shape))}"
            if value.ndim != len(spec.shape):
                raise ValueError(rule)
            for wanted, length in zip(spec.shape, value.shape, strict=True):
                if not isinstance(wanted, str):
                    require_equal(length, wanted, rule)
                elif wanted in found:
                    require_equal(length, found[wanted], f"{rule}: {wanted} is {found[wanted]} in {sources[wanted]!r}")
                else:
                    found[wanted], sources[wanted] = length, spec.name
        return found


def _match(specs: Tree, value: Any, name: str, given: dict[str, Any]) -> None:
    for path, spec, part in trees.matched(specs, value, (name,)):
        if isinstance(spec, Spec):
            _give(str(spec.name), part, given)
        elif spec is not None or part is not None:
            label = f"program: input {trees.path_text(path)!r}"
            raise TypeError(f"{label} must be {trees.described(spec)}, but got {trees.described(part)}")


def _give(name: str, value: Any, given: dict[str, Any]) -> None:
    if name in given:
        raise TypeError(f"program: got two values for {name!r}")
    given[name] = value


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names)) or "no inputs"
