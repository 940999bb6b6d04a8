"""Turns a command's SOURCE, with its `--input` and `--dim` options, into a graph, a program or a call."""

import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import brograph
from brograph import limits
from brograph.cli.arguments import (
    bind_dims,
    listed,
    parse_arrays,
    parse_dims,
    parse_inputs,
    require_known_dims,
)
from brograph.cli.onnx_files import fed_inputs, is_onnx, load_model
from brograph.cli.output import UserError
from brograph.cli.torch_files import is_pt2, load_exported
from brograph.cli.values import array_for, arrays_for
from brograph.compiler.options import MATMUL_PRECISION, QUANTIZE
from brograph.formats.bgx.container import is_artifact
from brograph.ir import lengths
from brograph.ir.graph import Graph
from brograph.ir.node import Array, Node, type_text
from brograph.ir.text import parse_graph
from brograph.programs.inlining import inline
from brograph.programs.program import Program, draft, load
from brograph.system.errors import CompilerError, FormatError
from brograph.system.mapping import refuse_lfs_pointer
from brograph.tensor import encoding
from brograph.tensor.spec import Spec, Symbol, spec_of, symbols_in
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.tracing import Traced

# Not the file's own name, which may be that of a module in use.
_MODULE = "__brograph_source__"


def load_graph(source: str, inputs: Iterable[str], dims: Iterable[str]) -> Graph:
    """Nothing is compiled, and an artifact's code is not loaded."""
    if _is_text(source):
        graph = _read_text(source, parse_dims(dims))
        if parse_inputs(inputs):
            raise UserError(f"--input does not apply to {source}, which declares its own inputs")
        graph = replace(graph, precision=_precision_for(graph), quantize=QUANTIZE.get() or graph.quantize)
        return rewritten.graph if (rewritten := encoding.rewrite(graph)) else graph
    return load_program(source, inputs, dims, native=False).graph


def load_program(source: str, inputs: Iterable[str], dims: Iterable[str], native: bool = True) -> Program:
    """The program for inputs of the types that the options describe. Unless `native`, it runs eagerly."""
    inputs, bound = list(inputs), parse_dims(dims)
    specs = parse_inputs(inputs)
    found = _find(source, inputs, bound, native and not specs and not bound)
    if isinstance(found, Program) and not specs and not bound and _suits_options(found):
        return found
    return _built(source, found, specs, bound, native)


def load_call(
    source: str, inputs: Iterable[str], dims: Iterable[str], make_up: bool = False, native: bool = True
) -> tuple[Program, tuple[Array, ...]]:
    """A program and an array for each of its inputs. With `make_up`, those that no file gives are random.

    A source that is a program already keeps its symbolic lengths, and so its code.
    """
    inputs, bound = list(inputs), parse_dims(dims)
    specs = parse_inputs(inputs)
    found = _find(source, inputs, bound, native, make_up)
    if isinstance(found, Program):
        program = found if _suits_options(found) else _built(source, found, {}, {}, native)
    else:
        program = _built(source, found, specs, bound, native)
    known = {str(spec.name) for spec in program.inputs}
    if isinstance(found, _TextGraph):
        specs = {name: spec for name, spec in specs.items() if name not in found.weights}
    elif isinstance(found, Program):
        require_known_dims(bound, symbols_in([*program.inputs, *specs.values()]))
    if unknown := [name for name in specs if name not in known]:
        raise UserError(f"--input {unknown[0]}: {source} has no such input (it has {listed(sorted(known))})")
    return program, arrays_for(program, specs, parse_arrays(inputs), bound, make_up)


class _Function(NamedTuple):
    function: Callable[..., Any]
    name: str


class _TextGraph(NamedTuple):
    graph: Graph
    # Text holds no values, so these come from `--input`.
    weights: dict[str, Array]


class _OnnxModel(NamedTuple):
    model: Any


def _precision_for(graph: Graph) -> str:
    """What a source was made with holds, unless a flag or a variable says otherwise."""
    return MATMUL_PRECISION.get() if MATMUL_PRECISION.is_set() else graph.precision


def _suits_options(program: Program) -> bool:
    if not MATMUL_PRECISION.is_set() and not QUANTIZE.get():
        return True
    return _precision_for(program.graph) == program.graph.precision and QUANTIZE.get() in ("", program.graph.quantize)


def _is_text(source: str) -> bool:
    is_python = source.rpartition(":")[0].endswith(".py") or source.endswith(".py")
    return not (is_python or is_onnx(source) or is_pt2(source) or is_artifact(source))


def _find(
    source: str, inputs: list[str], dims: Mapping[str, int], native: bool, make_up: bool = False
) -> Program | _Function | _TextGraph | _OnnxModel:
    file, _, name = source.rpartition(":")
    if file.endswith(".py") and name:
        function = _look_up(Path(file), name)
        return function if isinstance(function, Program) else _Function(function, name)
    if source.removesuffix(":").endswith(".py"):
        raise UserError(f"name a function in the file, as in {source.removesuffix(':')}:model")
    if is_onnx(source):
        return _OnnxModel(load_model(source, inputs))
    if is_pt2(source) or is_artifact(source):
        with _eager_unless(native):
            return load_exported(source) if is_pt2(source) else load(source)
    graph, given = _read_text(source, dims), parse_arrays(inputs)
    if unknown := [name for name in parse_inputs(inputs) if all(name != each.attributes.name for each in graph.inputs)]:
        raise UserError(f"--input {unknown[0]}: {source} has no such input")
    weights = {}
    for node in graph.inputs:
        if node.attributes.weight:
            array = weights[node.attributes.name] = array_for(_spec_of_input(source, graph, node), given, {}, make_up)
            if (array.shape, array.dtype) != (node.shape, node.dtype):
                wanted, got = type_text(node.shape, node.dtype), type_text(array.shape, array.dtype)
                raise UserError(f"--input {node.attributes.name}: must be {wanted}, but is {got}")
    return _TextGraph(graph, weights)


def _built(
    source: str,
    found: Program | _Function | _TextGraph | _OnnxModel,
    specs: Mapping[str, Spec],
    dims: Mapping[str, int],
    native: bool,
) -> Program:
    if isinstance(found, _Function):
        call, order = _by_parameter(found.function, found.name, list(specs))
        specs = bind_dims({name: specs[name] for name in order}, dims)
    elif isinstance(found, Program):
        specs = bind_dims({**{str(spec.name): spec for spec in found.inputs}, **specs}, dims)
        call = _by_keyword(found, list(specs))
    elif isinstance(found, _OnnxModel):
        call, specs = _with_named_outputs(source, found.model, specs, dims)
    else:
        call, specs = _replaying(source, found)
    settings = {}
    if isinstance(found, Program | _TextGraph):
        graph = found.graph
        if isinstance(found, Program) and graph.quantize and QUANTIZE.get() not in ("", graph.quantize):
            raise UserError(f"{source} is in {graph.quantize} already: quantise the model that it was made from")
        settings = {"matmul_precision": _precision_for(graph), "quantize": QUANTIZE.get() or graph.quantize}
    loose = brograph.loose_lengths() if isinstance(found, _OnnxModel) else contextlib.nullcontext()
    with users_code(source), loose, brograph.options(**settings):
        traced = draft(call, list(specs.values()))
    with _eager_unless(native):
        return traced.build()


def _eager_unless(native: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if native else brograph.options(eager=True)


def _with_named_outputs(
    source: str, model: Any, given: Mapping[str, Spec], dims: Mapping[str, int]
) -> tuple[Callable[..., Any], dict[str, Spec]]:
    """A function that gives an ONNX model's outputs as a dict, so that a program keeps their names."""
    from brograph.onnx.axes import described
    from brograph.onnx.model import ANY_SHAPE

    specs = {name: given.get(name, spec) for name, spec in fed_inputs(model, given).items()}
    if unranked := [name for name, spec in specs.items() if spec.shape == ANY_SHAPE]:
        raise UserError(f"{source} does not give the shape of {unranked[0]!r}: describe it with --input")
    names, call = [spec.name for spec in model.outputs], _by_keyword(model, list(specs))
    specs = dict(zip(specs, described(list(bind_dims(specs, dims).values()), str.isidentifier), strict=True))
    return lambda *values: dict(zip(names, call(*values), strict=True)), specs


def _replaying(source: str, text: _TextGraph) -> tuple[Callable[..., Any], dict[str, Spec]]:
    """A function that computes the graph. The new value of an input that it updates is one more result."""
    graph = text.graph
    arguments = [node for node in graph.inputs if not node.attributes.weight]
    specs = {node.attributes.name: _spec_of_input(source, graph, node) for node in arguments}
    traced = Traced(graph, tuple(spec_of(node, "") for node in graph.outputs), (), (), ())

    def call(*values: Tensor) -> Any:
        given = dict(zip(specs, values, strict=True)) | {name: asarray(each) for name, each in text.weights.items()}
        results = inline(traced, [given[node.attributes.name] for node in graph.inputs], {})
        return results[0] if len(results) == 1 else results

    return call, specs


def _spec_of_input(source: str, graph: Graph, node: Node) -> Spec:
    shape: list[int | str] = []
    typical = dict(graph.typical)
    for length in node.shape:
        atom = lengths.as_atom(length)
        if isinstance(length, int):
            shape.append(length)
        elif atom is not None and atom.kind == "symbol" and atom.name:
            shape.append(Symbol(atom.name, typical=typical.get(atom.name)))
        else:
            raise UserError(f"{source}: the length {length} of %{node.attributes.name} needs --dim for each name in it")
    return Spec(shape, node.dtype, node.attributes.name)


def _look_up(file: Path, name: str) -> Callable[..., Any]:
    module = _import(file)
    try:
        function: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _MODULE]
        raise UserError(f"{file} has no {name!r} (it defines {listed(own)})") from None
    if not callable(function) or isinstance(function, type):
        found = "a class: name an instance of it" if callable(function) else f"of type {type(function).__name__}"
        raise UserError(f"{file}:{name} must be a function, but is {found}")
    return function


def _by_keyword(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    return lambda *values: function(**dict(zip(names, values, strict=True)))


def _by_parameter(function: Callable[..., Any], label: str, names: list[str]) -> tuple[Callable[..., Any], list[str]]:
    """Matches inputs to parameters by name. Those that match none go to `*args` or `**kwargs`, in the order given."""
    signature = inspect.signature(function)
    rest = {
        each.kind: key
        for key, each in signature.parameters.items()
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    parameters = {key: each for key, each in signature.parameters.items() if each.kind not in rest}
    others = [name for name in names if name not in parameters]
    if others and not rest:
        raise UserError(f"--input {others[0]}: {label} has no such parameter (it has {listed(parameters)})")
    for key, parameter in parameters.items():
        if key not in names and parameter.default is parameter.empty:
            raise UserError(f"{label} needs {key!r}: describe it as in --input '{key}=float32[batch,64]'")
    order = [key for key in parameters if key in names] + others

    def call(*values: Tensor) -> Any:
        given = dict(zip(order, values, strict=True))
        extra = {name: given.pop(name) for name in others}
        bound = signature.bind_partial()
        bound.arguments.update(given)
        if extra:
            kind, key = min(rest.items())
            bound.arguments[key] = extra if kind is inspect.Parameter.VAR_KEYWORD else tuple(extra.values())
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    return call, order


def _import(file: Path) -> Any:
    """Runs `file` as Python would, but not as `__main__`."""
    # Raises the usual error for a file that is missing or unreadable.
    file.open("rb").close()
    refuse_lfs_pointer(file)
    description = importlib.util.spec_from_file_location(_MODULE, file.absolute())
    assert description is not None and description.loader is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(description)
    sys.path.insert(0, str(file.resolve().parent))
    with users_code(str(file)):
        description.loader.exec_module(module)
    return module


@contextlib.contextmanager
def users_code(source: str) -> Iterator[None]:
    """Reports an error as the user's, with their line. What they print goes to stderr, away from our output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except CompilerError:
        raise
    except (Exception, SystemExit) as error:
        ours = (os.path.dirname(brograph.__file__) + os.sep, os.path.dirname(os.__file__) + os.sep, "<")
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(ours) and "site-packages" not in Path(frame.filename).parts
        ]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else source
        raise UserError(f"{place}: {type(error).__name__}: {error}") from None


def _read_text(path: str, dims: Mapping[str, int]) -> Graph:
    if ":" in path and path.rpartition(":")[2].isidentifier() and not os.path.exists(path):
        raise UserError(f"{path}: there is no such file, and a function is named as in model.py:model")
    refuse_lfs_pointer(path)
    try:
        text = limits.text_bytes(Path(path)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{path}: not a file of text IR, which is UTF-8") from None
    except ValueError as error:
        raise FormatError(f"{path}: not a file of text IR: {error}") from None
    text = re.sub(r"\r\n?", "\n", text)
    graph = parse_graph(text, path, closed=True)
    if dims:
        symbols = {name for node in graph.inputs for length in node.shape for name in lengths.symbols_of(length)}
        require_known_dims(dims, symbols)
        graph = parse_graph(text, path, dims, closed=True)
    return graph
