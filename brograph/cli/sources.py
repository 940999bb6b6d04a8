"""Turns a command's SOURCE, with its `--input` and `--dim` options, into a graph."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import brograph
from brograph.cli.arguments import bind_dims, listed, parse_dims, parse_inputs, require_known_dims
from brograph.cli.output import UserError
from brograph.frontend.program import Program
from brograph.frontend.spec import Spec, shape_of
from brograph.frontend.tensor import Tensor
from brograph.frontend.tracing import placeholder, trace
from brograph.ir import lengths, requirements
from brograph.ir.errors import CompilerError, FormatError
from brograph.ir.graph import Graph
from brograph.ir.text import parse_graph

# Not the file's own name, which may be that of a module in use.
_MODULE = "__brograph_source__"


def load_graph(source: str, inputs: Iterable[str], dims: Iterable[str]) -> Graph:
    specs, bound = parse_inputs(inputs), parse_dims(dims)
    file, _, name = source.rpartition(":")
    if file.endswith(".py") and name:
        return _trace(source, *load_function(Path(file), name, specs, bound))
    if source.removesuffix(":").endswith(".py"):
        raise UserError(f"name a function in the file, as in {source.removesuffix(':')}:model")
    graph = _read_text(source, bound)
    if specs:
        raise UserError(f"--input does not apply to {source}, which declares its own inputs")
    return graph


def load_function(
    file: Path, name: str, specs: Mapping[str, Spec], dims: Mapping[str, int]
) -> tuple[Callable[..., Any], list[Spec]]:
    """What `compile` needs: a function that takes the described inputs by position, and their specs in that order."""
    module = _import(file)
    try:
        function: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == _MODULE]
        raise UserError(f"{file} has no {name!r} (it defines {listed(own)})") from None
    if not callable(function) or isinstance(function, type):
        found = "a class: name an instance of it" if callable(function) else f"of type {type(function).__name__}"
        raise UserError(f"{file}:{name} must be a function, but is {found}")
    if isinstance(function, Program):
        specs = {**{str(spec.name): spec for spec in function.inputs}, **specs}
        return _by_keyword(function, list(specs)), list(bind_dims(specs, dims).values())
    call, order = _by_parameter(function, name, list(specs))
    return call, list(bind_dims({each: specs[each] for each in order}, dims).values())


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
    description = importlib.util.spec_from_file_location(_MODULE, file.absolute())
    assert description is not None and description.loader is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(description)
    sys.path.insert(0, str(file.resolve().parent))
    with users_code(str(file)):
        description.loader.exec_module(module)
    return module


def _trace(source: str, function: Callable[..., Any], specs: list[Spec]) -> Graph:
    nodes = [placeholder(str(spec.name), shape_of(spec), spec.dtype) for spec in specs]
    with users_code(source):
        traced, _ = trace(lambda: function(*map(Tensor, nodes)), nodes)
    return traced.graph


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
    with open(path, "rb") as file:
        content = file.read()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{path}: not a file of text IR, which is UTF-8") from None
    graph = parse_graph(text, path)
    if dims:
        symbols = {name for node in graph.inputs for length in node.shape for name in lengths.symbols_of(length)}
        require_known_dims(dims, symbols)
        graph = parse_graph(text, path, dims)
    # Text written by hand need not list what keeps its slices inside their buffers.
    with requirements.collecting() as implied:
        for node in graph.nodes:
            node.primitive.infer(node.attributes, *node.operands)
    known = {requirement[:2] for requirement in graph.requirements}
    return replace(graph, requirements=(*graph.requirements, *(each for each in implied if each[:2] not in known)))
