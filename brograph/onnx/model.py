"""Loads a model, and calls or compiles it."""

import contextlib
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import brograph as bg
from brograph.onnx import interpreter
from brograph.onnx.axes import described
from brograph.onnx.graph import Graph
from brograph.onnx.halves import rounded
from brograph.onnx.reader import Reader, opsets_of, require_closed
from brograph.onnx.support import unsupported_ops
from brograph.onnx.tensors import DTYPES, TensorReader, type_name
from brograph.onnx.validation import validate
from brograph.onnx.values import Array, as_tensor
from brograph.system.mapping import refuse_lfs_pointer
from brograph.system.recent import Recent

# The shape in the spec of an input or output whose rank the file does not give.
ANY_SHAPE = ("...",)
# What exporters write for a length that has no name.
_NAMELESS = ("", "?", "None", "-1")
_MOST_VARIANTS, _MOST_PROGRAMS = 16, 64

Shapes = tuple[tuple[int | str, ...], ...]


class Model:
    """An ONNX model as a function of tensors, to which `jit` and `grad` apply. Make one with `load`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[bg.Spec],
        outputs: Sequence[bg.Spec | None],
        optional_inputs: Sequence[bg.Spec] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.inputs: tuple[bg.Spec, ...] = described(inputs)
        # Those that have an initialiser. Each is a constant, unless it is given by name.
        self.optional_inputs: tuple[bg.Spec, ...] = described(optional_inputs)
        self.metadata: dict[str, str] = dict(metadata or {})
        self._optional = {str(spec.name): spec for spec in self.optional_inputs}
        self._variants: Recent[Model] = Recent(_MOST_VARIANTS)
        self._graph, self._declared_outputs = graph, outputs
        self._warned: set[str] = set()
        # Those that calls have needed. An empty tuple stands for one that could not be compiled.
        self._programs: Recent[tuple[bg.Program, ...]] = Recent(_MOST_PROGRAMS)

    def __getstate__(self) -> dict[str, Any]:
        kept = "_graph", "inputs", "_declared_outputs", "optional_inputs", "metadata"
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from 0.1.0 has neither optional inputs nor metadata.
        specs = state["inputs"], state["_declared_outputs"], state.get("optional_inputs", ())
        Model.__init__(self, state["_graph"], *specs, state.get("metadata"))

    @cached_property
    def outputs(self) -> tuple[bg.Spec, ...]:
        """As the file declares them. Where it leaves a type out, that is worked out from the inputs if it can be."""
        specs = [each or bg.Spec(ANY_SHAPE, "float32") for each in self._declared_outputs]
        if any(spec.shape == ANY_SHAPE for spec in specs):
            with contextlib.suppress(ValueError, TypeError, IndexError), bg.options(eager=True):
                specs = list(self.compile().outputs)
        return tuple(
            bg.Spec(spec.shape, spec.dtype, name) for spec, name in zip(specs, self._graph.outputs, strict=True)
        )

    def __call__(self, /, *inputs: Any, **by_name: Any) -> tuple[bg.Tensor, ...]:
        """The outputs in the file's order, for tensors or NumPy arrays.

        It compiles once, with symbolic lengths. Where a rank depends on a length, that length is fixed. Where a rank or
        an axis depends on data, the graph is built anew at each call.
        """
        if (variant := self._taking(by_name)) is not self:
            self._require_count(inputs)
            return variant(*inputs, **by_name)
        arguments = self._arguments(inputs, by_name)
        try:
            arrays = list(map(np.asarray, arguments))
        except bg.TracerError:
            return self._apply(*map(bg.asarray, arguments))
        for shapes in _ever_narrower(self.inputs, arrays):
            if (program := self._program(shapes)) is not None:
                # If the inputs themselves are wrong, the last way says so, in terms of their own lengths.
                with contextlib.suppress(ValueError, TypeError):
                    return program(*arguments)
        return bg.realize(self._apply(*map(bg.asarray, arrays)))

    def compile(self, /, **input_shapes: Any) -> bg.Program:
        """One program for inputs of the shapes in the file, or of those given by name. A string is a symbolic length.

        An optional input is an input of the program only if its shape is given. It refuses a model in which a rank or
        an axis depends on the value of a tensor.
        """
        if (variant := self._taking(input_shapes)) is not self:
            return variant.compile(**input_shapes)
        self._require_inputs(input_shapes)
        specs = []
        for spec in self.inputs:
            shape = input_shapes.get(str(spec.name), spec.shape)
            specs.append(bg.Spec(getattr(shape, "shape", shape), spec.dtype, spec.name))
            if specs[-1].shape == ANY_SHAPE:
                raise ValueError(f"compile: the file does not give the rank of {spec.name!r}, so pass its shape")
            _require_shape(spec, specs[-1].shape)
        with bg.loose_lengths():
            return bg.compile(self._apply, *described(specs, str.isidentifier), output_names=self._graph.outputs)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]" for spec in self.inputs)
        return f"<Model ({inputs}) -> ({', '.join(self._graph.outputs)})>"

    def _program(self, shapes: Shapes) -> bg.Program | None:
        options = bg.get_options()
        del options["threads"]
        key = shapes, *options.values()
        if (found := self._programs.use(key)) is None:
            try:
                found = (self.compile(**dict(zip(self._graph.inputs, shapes, strict=True))),)
            except (ValueError, TypeError, IndexError):
                found = ()
            self._programs.put(key, found)
        return found[0] if found else None

    def _apply(self, *inputs: bg.Tensor) -> tuple[bg.Tensor, ...]:
        with bg.loose_lengths():
            results = interpreter.run(self._graph, inputs, ChainMap(), self._warned)
        return tuple(as_tensor(rounded(each)) for each in results)

    def _taking(self, names: Mapping[str, Any]) -> "Model":
        """This model, with the optional inputs among `names` as further inputs. It shares the other weights."""
        if self._optional.keys().isdisjoint(names):
            return self
        fed = tuple(name for name in self._optional if name in names)
        if (variant := self._variants.use(fed)) is not None:
            return variant
        constants = {name: value for name, value in self._graph.constants.items() if name not in fed}
        graph = Graph([*self._graph.inputs, *fed], self._graph.outputs, constants, self._graph.nodes)
        inputs = [*self.inputs, *(self._optional[name] for name in fed)]
        return self._variants.put(fed, Model(graph, inputs, self._declared_outputs))

    def _require_count(self, positional: Sequence[Any]) -> None:
        if len(positional) > len(self.inputs):
            raise TypeError(f"the model takes {self._graph.inputs}, but got {len(positional)} arguments")

    def _require_inputs(self, names: Mapping[str, Any]) -> None:
        if unknown := [name for name in names if name not in self._graph.inputs]:
            raise TypeError(f"the model has no input {unknown[0]!r}: it takes {self._graph.inputs}")

    def _arguments(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = self._graph.inputs
        self._require_inputs(named)
        self._require_count(positional)
        given = dict(zip(names, positional, strict=False))
        if repeated := given.keys() & named.keys():
            raise TypeError(f"the model got two values for {min(repeated)!r}")
        given |= named
        if missing := [name for name in names if name not in given]:
            raise TypeError(f"the model got no value for {', '.join(map(repr, missing))}")
        return [_checked_input(spec, given[name]) for name, spec in zip(names, self.inputs, strict=True)]


def _ever_narrower(specs: Sequence[bg.Spec], arrays: Sequence[Array]) -> Iterator[Shapes]:
    """The shapes to compile for: the file's, then with the lengths of 0 and 1 fixed, and then those of `arrays`."""
    general = tuple(
        tuple(f"{spec.name}_{axis}" for axis in range(array.ndim)) if spec.shape == ANY_SHAPE else spec.shape
        for spec, array in zip(specs, arrays, strict=True)
    )
    yield general
    exact = tuple(array.shape for array in arrays)
    narrower = tuple(
        tuple(length if length <= 1 else name for name, length in zip(*pair, strict=True))
        for pair in zip(general, exact, strict=True)
    )
    yield from (each for each in dict.fromkeys([narrower, exact]) if each != general)


def general_program(model: Model) -> bg.Program | None:
    """The one that a call tries first, if there is one."""
    shapes = tuple(spec.shape for spec in model.inputs)
    return None if ANY_SHAPE in shapes else model._program(shapes)


def _checked_input(spec: bg.Spec, value: Any) -> Any:
    """`value` as an array or a tensor, if it fits `spec`."""
    if isinstance(value, np.generic):
        value = np.asarray(value)
    elif not isinstance(value, bg.Tensor | np.ndarray):
        # Python's numbers have no dtype of their own, but a fraction is no integer.
        value = bg.asarray(value) if hasattr(value, "__dlpack__") else np.asarray(value)
        kinds = "biu" if spec.dtype.kind in "biu" else "biuf"
        if isinstance(value, np.ndarray) and (value.dtype.kind in kinds or not value.size):
            value = bg.asarray(value.tolist(), dtype=spec.dtype)
    if value.dtype != spec.dtype and value.dtype.name != spec.dtype.name:
        raise TypeError(f"the model's input {spec.name!r} must be {spec.dtype}, but got {value.dtype}")
    _require_shape(spec, value.shape)
    return value


def _require_shape(spec: bg.Spec, shape: tuple[Any, ...]) -> None:
    pairs = zip(spec.shape, shape, strict=False)
    differs = any(isinstance(fixed, int) and isinstance(length, int) and fixed != length for fixed, length in pairs)
    if spec.shape != ANY_SHAPE and (differs or len(shape) != len(spec.shape)):
        raise ValueError(f"the model's input {spec.name!r} must have shape {spec.shape}, but got {shape}")


def load(path_or_proto: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Model:
    """The model in an `.onnx` file, in the bytes of one, or in a `ModelProto`, which is left unchanged.

    External data is mapped, not read: a call that needs it raises `FormatError` if its file has been written into. So
    does loading a damaged model, or one that cannot run, with a list of all that it lacks.
    """
    with opened(path_or_proto) as (proto, path):
        return model_of(proto, path)


@contextlib.contextmanager
def opened(
    path_or_proto: str | os.PathLike[str] | bytes | onnx.ModelProto,
) -> Iterator[tuple[onnx.ModelProto, Path | None]]:
    """The message, and its file if it has one. A `FormatError` in the block is given the file's name."""
    path = Path(path_or_proto) if isinstance(path_or_proto, str | os.PathLike) else None
    source = path_or_proto if path is None else path.read_bytes()
    if not isinstance(source, bytes | onnx.ModelProto):
        raise TypeError(f"load: needs a path, bytes or a ModelProto, but got {type(source).__name__}")
    name = path or "the ONNX model"
    if isinstance(source, bytes):
        refuse_lfs_pointer(name, source)
    try:
        source = onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source
        yield source, path
    except DecodeError as error:
        raise bg.FormatError(f"{name}: cut short, damaged or not an ONNX file: {error}") from None
    except bg.FormatError as error:
        raise bg.FormatError(f"{name}: {error}") from None


def model_of(proto: onnx.ModelProto, path: Path | None) -> Model:
    opsets = opsets_of(proto.opset_import)
    if not proto.graph.output or not opsets:
        raise bg.FormatError(
            f"cut short or not an ONNX model: it has no {'opset' if proto.graph.output else 'outputs'}"
        )
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise bg.FormatError(f"its opset is {opsets['']}, but the onnx package knows only {newest}: upgrade that")
    try:
        validate(proto)
    except ValueError as error:
        raise bg.FormatError(str(error)) from None
    reader = Reader(TensorReader(path), proto.functions)
    graph = reader.graph(proto.graph, opsets)
    require_closed(graph)
    inputs = [each for each in proto.graph.input if each.name in graph.inputs]
    outputs = [each for each in proto.graph.output if each.type.WhichOneof("value") not in (None, "tensor_type")]
    outputs += [each for each in proto.graph.output if each.type.tensor_type.elem_type]
    # The dicts of a `ZipMap` come as the tensor of their values.
    outputs = [
        each for each in outputs if each.type.sequence_type.elem_type.map_type.key_type != onnx.TensorProto.INT64
    ]
    problems = unsupported_ops(graph, reader.foreign)
    problems += [_type_problem("input", each) for each in inputs if _spec(each) is None]
    problems += [_type_problem("output", each) for each in outputs if _spec(each) is None]
    if problems:
        raise bg.FormatError(
            "cannot run, because these are not supported:" + "".join(f"\n  {each}" for each in problems)
        )
    optional = [each for each in proto.graph.input if each.name not in graph.inputs]
    return Model(
        graph,
        list(filter(None, map(_spec, inputs))),
        [_spec(each) for each in proto.graph.output],
        list(filter(None, map(_spec, optional))),
        {as_text(each.key): as_text(each.value) for each in proto.metadata_props},
    )


def as_text(field: str | bytes) -> str:
    """Protobuf hands out a string that it cannot decode as bytes."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _spec(info: onnx.ValueInfoProto) -> bg.Spec | None:
    tensor = info.type.tensor_type
    if tensor.elem_type not in DTYPES:
        return None

    def length(axis: int, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return f"{info.name}_{axis}" if dim.dim_param in _NAMELESS else dim.dim_param

    shape = [length(*each) for each in enumerate(tensor.shape.dim)] if tensor.HasField("shape") else ANY_SHAPE
    return bg.Spec(shape, DTYPES[tensor.elem_type], info.name)


def _type_problem(role: str, info: onnx.ValueInfoProto) -> str:
    kind = info.type.WhichOneof("value") or "tensor_type"
    name = type_name(info.type.tensor_type.elem_type) if kind == "tensor_type" else kind.removesuffix("_type")
    return f"the {role} {info.name!r} of type {name}"
