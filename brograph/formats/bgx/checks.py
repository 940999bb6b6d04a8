"""What a checksum cannot show: that a manifest is well formed, and agrees with its graph.

Kernels go by the graph's shapes, so a weight of any other would be read beyond its end. All raise `ValueError`.
"""

import functools
import math
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from brograph import limits
from brograph.formats.bgx.manifest import Branch, Form, Leaf, Manifest, Section, Value, spec_of_leaf
from brograph.ir.node import Node, type_text
from brograph.ir.text import parse_graph
from brograph.runtime.plan import Output
from brograph.tensor.spec import shape_of


def check_manifest(manifest: Manifest, end: int) -> None:
    """`end` is where the sections end."""
    for tree in (manifest.parameters, manifest.results):
        _check_depth(tree)
    _fitting(Manifest)(manifest)
    for tree in (manifest.parameters, manifest.results):
        names = [leaf.name for leaf in _checked_leaves(tree)]
        _expect(len(set(names)) == len(names), "two inputs, or two outputs, have one name")
    parameters = manifest.parameters
    is_named = parameters.kind == "dict" and all(isinstance(key, str) for key in parameters.keys)
    _expect(is_named, "the parameters are not a dict by name")

    _check_section(manifest.graph, end)
    limits.require_count(manifest.graph.size, limits.MAX_TEXT_BYTES, "bytes of graph")
    for value in (*manifest.written, *manifest.weights, *(each.value for each in manifest.derived)):
        limits.require_shape(value.shape, "a weight or state")
        for form in value.forms:
            _check_form(form, value, end)
    for native in manifest.native:
        for section in native.sections:
            _check_section(section, end)

    count, written = len(manifest.states), len(manifest.written)
    is_numbered = sorted(state.number for state in manifest.states) == list(range(count))
    _expect(is_numbered and written <= count <= written + len(manifest.weights), "the states are wrongly numbered")
    _expect(len({state.key for state in manifest.states}) == count, "two states have one name")
    for _, sources, _ in manifest.derived:
        exist = all(0 <= source < len(manifest.weights) for source in sources)
        _expect(bool(sources) and exist, f"a weight cannot be derived from those numbered {list(sources)}")
    in_pieces = {number for number, value in enumerate(manifest.weights) if value.in_pieces}
    _expect(in_pieces <= {n for each in manifest.derived for n in each.sources}, "a weight's pieces are missing")


def check_interface(manifest: Manifest, inputs: Sequence[Node], outputs: Sequence[Output]) -> None:
    """Takes the graph's inputs, and the outputs of the graph or of its plan."""
    arguments, results = list(_checked_leaves(manifest.parameters)), list(_checked_leaves(manifest.results))
    given: list[Leaf | Value] = [*arguments, *manifest.written, *manifest.weights]
    _check_types("the graph's inputs", inputs, given)
    are_weights = [False] * (len(given) - len(manifest.weights)) + [True] * len(manifest.weights)
    _expect([node.attributes.weight for node in inputs] == are_weights, "the graph has other weights")
    updates = [None] * len(results) + [len(arguments) + number for number in range(len(manifest.written))]
    _expect([each.updates for each in outputs] == updates, "the graph has other outputs, or writes other states")
    for leaf, output in zip(results, outputs, strict=False):
        # A symbolic length is only shown, and another release may spell it otherwise.
        shown = [tuple(isinstance(n, int) and (n,) for n in each.shape) for each in (leaf, output)]
        cause = f"the output {leaf.name!r} is {type_text(output.shape, output.dtype)} in the graph"
        _expect(shown[0] == shown[1] and leaf.dtype == output.dtype, cause)


def check_derived(manifest: Manifest) -> None:
    # The layers of a model repeat, and so do the graphs that derive their weights.
    parsed = functools.cache(lambda text: parse_graph(text, "the graph of a derived weight", closed=True))
    for text, sources, value in manifest.derived:
        _check_types("the sources of a weight", parsed(text).inputs, [manifest.weights[each] for each in sources])
        _check_types("the results that derive a weight", parsed(text).outputs, [value])


def _expect(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def _check_types(label: str, nodes: Sequence[Node], records: Sequence[Leaf | Value]) -> None:
    _expect(len(nodes) == len(records), f"{label} are {len(nodes)}, not {len(records)}")
    for node, record in zip(nodes, records, strict=True):
        shape = shape_of(spec_of_leaf(record)) if isinstance(record, Leaf) else record.shape
        if (node.shape, node.dtype) != (shape, record.dtype):
            raise ValueError(f"one of {label} is {node}, not {type_text(record.shape, record.dtype)}")


def _check_section(section: Section, end: int) -> None:
    offset, size = section.offset, section.size
    _expect(0 <= offset <= offset + size <= end, f"{size} bytes at offset {offset} lie outside the file's sections")


def _check_form(form: Form, value: Value, end: int) -> None:
    _check_section(form.section, end)
    shape = value.shape if form.layout is None else form.layout.packed_shape(value.shape)
    if (form.shape, form.dtype, form.section.size) != (shape, value.dtype, math.prod(shape) * value.dtype.itemsize):
        stored = f"{type_text(form.shape, form.dtype)} in {form.section.size} bytes"
        raise ValueError(f"{type_text(value.shape, value.dtype)} cannot be stored as {stored}")
    limits.require_shape(shape, "a packed weight")


def _check_depth(tree: Any) -> None:
    """Comes before the types are checked, since that recurses. A level of a tree is a record and a tuple."""
    level = [tree]
    for _ in range(2 * limits.MAX_NESTING + 4):
        level = [item for each in level if isinstance(each, tuple) for item in each]
    _expect(not level, f"inputs or results are nested beyond the limit of {limits.MAX_NESTING}")


def _checked_leaves(tree: Branch | Leaf | None) -> Iterator[Leaf]:
    if isinstance(tree, Leaf):
        limits.require_shape(tree.shape, repr(tree.name))
        _expect("" not in tree.shape, f"a length of {tree.name!r} has no name")
        spec_of_leaf(tree)
        yield tree
    elif tree is not None:
        has_keys = tree.kind not in ("tuple", "list")
        fits = len(set(tree.keys)) == len(tree.keys) == len(tree.children) * has_keys
        _expect(fits, f"a {tree.kind} of {len(tree.children)} cannot have the keys {tree.keys!r:.80}")
        for child in tree.children:
            yield from _checked_leaves(child)


@functools.cache
def _fitting(annotation: Any) -> Callable[[Any], bool]:
    """Tells whether a value is of the annotated type. A record of the right class raises for a field that is not."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda value: True
    if origin is typing.Literal:
        return lambda value: type(value) is str and value in arguments
    if origin in (typing.Union, types.UnionType):
        options = list(map(_fitting, arguments))
        return lambda value: any(fits(value) for fits in options)
    if origin is tuple:
        item_fits = _fitting(arguments[0])
        return lambda value: type(value) is tuple and all(map(item_fits, value))
    if origin is np.dtype:
        return lambda value: isinstance(value, np.dtype)
    if not hasattr(annotation, "_fields"):
        return lambda value: type(value) is annotation

    # Made when first needed, since a record may hold its own kind.
    fields = functools.cache(lambda: [_fitting(each) for each in typing.get_type_hints(annotation).values()])

    def record_fits(record: Any) -> bool:
        if type(record) is not annotation:
            return False
        for name, fits, value in zip(annotation._fields, fields(), record, strict=True):
            if not fits(value):
                raise ValueError(f"the {name} of a {annotation.__name__} cannot be {value!r:.80}")
        return True

    return record_fits
