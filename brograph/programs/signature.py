"""Matches the arguments of a call to a program's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from brograph.ir import lengths
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Node
from brograph.ir.requirements import require_at_most, require_equal
from brograph.tensor import trees
from brograph.tensor.dim import wrap_length
from brograph.tensor.spec import Spec, Symbol, length_of, shape_of, symbols_in
from brograph.tensor.trees import Tree


class _Source(NamedTuple):
    """The axis from which a symbol gets its value. Its length is `factor * symbol + rest`."""

    number: int
    axis: int
    factor: int
    rest: Length


def _sources(shapes: Sequence[Shape]) -> dict[str, _Source]:
    """For each symbol that follows from the shapes, in an order in which they can be worked out."""
    found: dict[str, _Source] = {}
    axes = [(number, axis, length) for number, shape in enumerate(shapes) for axis, length in enumerate(shape)]
    # Plain names first, so that a wrong length is blamed on the expression.
    axes.sort(key=lambda each: lengths.as_atom(each[2]) is None)
    count = -1
    while count < len(found):
        count = len(found)
        for number, axis, length in axes:
            if len(unknown := lengths.symbols_of(length) - found.keys()) == 1:
                name = unknown.pop()
                rest = lengths.substitute(length, {name: 0})
                factor = lengths.divide_exactly(length - rest, lengths.symbol(name))
                if isinstance(factor, int) and factor:
                    found[name] = _Source(number, axis, factor, rest)
    return found


def solvable(parameters: dict[str, Tree]) -> dict[str, Tree]:
    """`parameters`, in which an expression whose names get no values is itself a name, as `"seq-len"` is."""
    known = _sources(list(map(shape_of, trees.leaves(parameters)))).keys()

    def named(_: Any, spec: Spec) -> Spec:
        shape = [each if known >= lengths.symbols_of(length_of(each)) else Symbol(each) for each in spec.shape]
        return Spec(shape, spec.dtype, spec.name)

    return trees.map_with_paths(named, parameters)


class Signature:
    """`parameters` has a tree of named specs for each of a function's parameters, in order."""

    def __init__(self, parameters: dict[str, Tree]) -> None:
        self.parameters = parameters
        self.inputs: tuple[Spec, ...] = tuple(trees.leaves(parameters))
        self._names = dict.fromkeys(str(spec.name) for spec in self.inputs)
        self._shapes = list(map(shape_of, self.inputs))
        self._sources = _sources(self._shapes)
        # For each input, the first that has its shape.
        firsts: dict[Shape, int] = {}
        self._firsts = [firsts.setdefault(shape, number) for number, shape in enumerate(self._shapes)]
        self._described = [each for spec in self.inputs for each in spec.shape if isinstance(each, Symbol)]

    def typical(self) -> tuple[tuple[str, int], ...]:
        """The value to tune for, of each symbol for which that is not the default."""
        values = dict.fromkeys(symbols_in(self.inputs), lengths.TYPICAL)
        values |= {each: each.typical for each in reversed(self._described) if each.typical is not None}
        for each in self._described:
            values[each] = max(each.min, values[each] if each.max is None else min(each.max, values[each]))
        return tuple((name, value) for name, value in values.items() if value != lengths.TYPICAL)

    def require_bounds(self) -> None:
        for each in self._described:
            require_at_most(each.min, length_of(each), f"program: {each} must be at least {each.min}")
            if each.max is not None:
                require_at_most(length_of(each), each.max, f"program: {each} must be at most {each.max}")

    def flatten(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """A value for each input. A tree may be given whole, or else leaf by leaf."""
        if not positional and named.keys() == self._names.keys():
            return list(map(named.__getitem__, self._names))
        flat = not any(value is None or isinstance(value, trees.BRANCHES) for value in positional)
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
        for spec, value in zip(self.inputs, values, strict=True):
            if value.dtype != spec.dtype:
                raise TypeError(f"program: input {spec.name!r} must be {spec.dtype}, but got {value.dtype}")
            if value.ndim != len(spec.shape):
                raise ValueError(_shape_rule(spec, value))
        found: dict[str, Any] = {}
        solve = lengths.substitute if any(isinstance(value, Node) for value in values[:1]) else lengths.evaluate
        for name, (number, axis, factor, rest) in self._sources.items():
            found[name] = (values[number].shape[axis] - solve(rest, found)) // factor
            if rest != 0 or factor < 0:
                require_at_most(0, found[name], _shape_rule(self.inputs[number], values[number]))
        # A decoder has new lengths at each call, and the same few shapes in all its layers.
        expected = {first: tuple(solve(each, found) for each in self._shapes[first]) for first in set(self._firsts)}
        for spec, first, value in zip(self.inputs, self._firsts, values, strict=True):
            if value.shape != expected[first]:
                for length, wanted, got in zip(self._shapes[first], expected[first], value.shape, strict=True):
                    require_equal(got, wanted, _shape_rule(spec, value) + self._origins(length, found))
        return found

    def _origins(self, length: Length, found: Mapping[str, Length]) -> str:
        names = sorted(lengths.symbols_of(length))
        origins = [f"{name} is {found[name]} in {self.inputs[self._sources[name].number].name!r}" for name in names]
        return f": {', '.join(origins)}" if origins else ""


def _shape_rule(spec: Spec, value: Array | Node) -> str:
    got = tuple(map(wrap_length, value.shape))
    return f"program: input {spec.name!r} must have shape {spec.shape}, but got {got}"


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
