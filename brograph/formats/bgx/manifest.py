"""What an artifact says of itself. Saved files hold these names, so a record may only gain fields, with defaults."""

import functools
import keyword
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from brograph import limits
from brograph.formats.bgx.records import Codec
from brograph.ir.buffer import Layout
from brograph.ir.dtypes import DType
from brograph.tensor import trees
from brograph.tensor.spec import Spec, Symbol, is_expression
from brograph.tensor.trees import Tree


class NotSavable(ValueError):
    """A program holds something that an artifact cannot."""


class Section(NamedTuple):
    """A run of the file's bytes, with its SHA-256 in format 1 and its 128-bit XXH3 from then on."""

    offset: int
    size: int
    sha256: str = ""
    xxh3: str = ""


class Described(NamedTuple):
    """What the `Symbol` of an axis says."""

    axis: int
    min: int
    max: int | None
    typical: int | None


class Leaf(NamedTuple):
    name: str
    shape: tuple[int | str, ...]
    dtype: DType
    # The axes whose strings are expressions. The others are names, however they read.
    expressions: tuple[int, ...] = ()
    symbols: tuple[Described, ...] = ()


class Branch(NamedTuple):
    kind: Literal["tuple", "list", "dict", "OrderedDict", "namedtuple"]
    children: tuple["Branch | Leaf | None", ...]
    # A dict's keys, or a named tuple's fields.
    keys: tuple[Any, ...] = ()
    type_name: str = ""


class Form(NamedTuple):
    """A value's bytes in one layout, where None is row-major. The shape and dtype are those of that layout."""

    layout: Layout | None
    shape: tuple[int, ...]
    dtype: DType
    section: Section


class Value(NamedTuple):
    """A weight or a state. If it has no form, it is all zeros or else is `in_pieces`, among the derived weights."""

    shape: tuple[int, ...]
    dtype: DType
    forms: tuple[Form, ...]
    in_pieces: bool = False


class Derived(NamedTuple):
    """The result of `graph` on the weights numbered `sources`."""

    graph: str
    sources: tuple[int, ...]
    value: Value


class NamedState(NamedTuple):
    """`number` counts through the written states and then the weights. `key` is the name in `Program.state`."""

    key: str
    name: str | None
    number: int
    # Whether the system draws its value at each call.
    is_entropy: bool = False


class Recipe(NamedTuple):
    """Code that computes the weight which a plan numbers `source`, of row-major shape `shape`, in `layout`."""

    source: int
    layout: Layout | None
    shape: tuple[int, ...]
    plan: Section
    objects: tuple[Section, ...]


class Native(NamedTuple):
    """The code for one target."""

    target: str
    system: str
    features: tuple[str, ...]
    abi: str
    plan: Section
    objects: tuple[Section, ...]
    runner: Section
    recipes: tuple[Recipe, ...] = ()

    @property
    def sections(self) -> list[Section]:
        later = (section for recipe in self.recipes for section in (recipe.plan, *recipe.objects))
        return list(dict.fromkeys([self.plan, self.runner, *self.objects, *later]))


class Manifest(NamedTuple):
    release: str
    parameters: Branch
    results: Branch | Leaf | None
    graph: Section
    # The graph's inputs are the parameters' leaves, `written`, and `weights`, which begin with the states only read.
    written: tuple[Value, ...]
    weights: tuple[Value, ...]
    derived: tuple[Derived, ...]
    states: tuple[NamedState, ...]
    native: tuple[Native, ...]
    # The options that it was compiled with, which the graph has too.
    matmul_precision: str = "highest"
    quantize: str = ""


@functools.cache
def manifest_codec() -> Codec[Manifest]:
    return Codec(Manifest)


def describe_tree(tree: Tree, depth: int = 0) -> Any:
    """A tree of specs, as records."""
    if not isinstance(tree, trees.BRANCHES):
        return tree and _leaf_of(tree)
    if depth >= limits.MAX_NESTING:
        raise NotSavable(f"to be saved, inputs and results may be nested at most {limits.MAX_NESTING} deep")
    children = tuple(describe_tree(child, depth + 1) for _, child in trees.children(tree))
    if isinstance(tree, Mapping):
        keys = tuple(map(_checked_key, tree))
        return Branch("OrderedDict" if isinstance(tree, OrderedDict) else "dict", children, keys)
    if hasattr(tree, "_fields"):
        return Branch("namedtuple", children, tree._fields, type(tree).__name__)
    return Branch("list" if isinstance(tree, list) else "tuple", children)


def restore_tree(record: Branch | Leaf | None) -> Tree:
    if not isinstance(record, Branch):
        return record and spec_of_leaf(record)
    children = [restore_tree(child) for child in record.children]
    if record.kind in ("dict", "OrderedDict"):
        return (dict if record.kind == "dict" else OrderedDict)(zip(record.keys, children, strict=True))
    if record.kind == "namedtuple":
        # A class of the same name and fields, since importing the original would run code that the file names.
        is_name = record.type_name.isidentifier() and not keyword.iskeyword(record.type_name)
        return namedtuple(record.type_name if is_name else "Result", record.keys, rename=True)(*children)
    return children if record.kind == "list" else tuple(children)


def _leaf_of(spec: Spec) -> Leaf:
    axes = list(enumerate(spec.shape))
    symbols = [Described(axis, each.min, each.max, each.typical) for axis, each in axes if isinstance(each, Symbol)]
    return Leaf(
        str(spec.name),
        tuple(each if isinstance(each, int) else str(each) for each in spec.shape),
        spec.dtype,
        tuple(axis for axis, each in axes if is_expression(each)),
        tuple(each for each in symbols if each != (each.axis, 0, None, None)),
    )


def spec_of_leaf(leaf: Leaf) -> Spec:
    known = {
        each.axis: functools.partial(Symbol, min=each.min, max=each.max, typical=each.typical) for each in leaf.symbols
    }
    shape = [
        each if isinstance(each, int) or axis in leaf.expressions else known.get(axis, Symbol)(each)
        for axis, each in enumerate(leaf.shape)
    ]
    return Spec(shape, leaf.dtype, leaf.name)


def _checked_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_checked_key, key))
    if key is not None and not isinstance(key, str | int | float):
        raise NotSavable(
            f"to be saved, a dict of inputs or results needs keys that are strings or numbers, not {key!r}"
        )
    return key
