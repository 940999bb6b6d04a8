"""import-linter holds which modules a package may import. These hold which of their names it may use."""

import ast
from pathlib import Path

import pytest

import brograph as bg

PACKAGE = Path(bg.__file__).parent
# Python's own, which start with an underscore only to keep clear of a named tuple's fields.
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}
SUBMODULES = {"fft", "nn", "optim", "random", "limits"}


def nodes_in(folder):
    return [node for file in (PACKAGE / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]


def names_used(node):
    match node:
        case ast.Attribute(attr=name):
            return [name]
        case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]):
            return [name]
        case ast.ImportFrom(names=aliases):
            return [alias.name for alias in aliases]
    return []


def is_of_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


def foreign_private_names(nodes):
    """Those that are used on something other than `self`, and that no class among `nodes` has."""
    own = {node.attr for node in nodes if is_of_self(node)} | OF_NAMED_TUPLES
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {name for node in nodes for name in names_used(node)}
    return {name for name in used - own if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("folder", ["onnx", "llm", "cli", "debug"])
def test_no_private_name_of_another_package_is_used(folder):
    assert not foreign_private_names(nodes_in(folder))


@pytest.mark.parametrize("folder", ["onnx", "llm"])
def test_only_what_all_lists_is_taken_from_the_package(folder):
    taken = set()
    for node in nodes_in(folder):
        match node:
            case ast.Attribute(value=ast.Name("bg")) | ast.ImportFrom(module="brograph"):
                taken.update(names_used(node))
    assert "Tensor" in taken
    assert not taken - {*bg.__all__, *SUBMODULES}


@pytest.mark.parametrize("code", ["x._node", "getattr(x, '_node', None)", "from a import _node", "self.x._node"])
def test_each_way_to_reach_a_private_name_is_seen(code):
    assert foreign_private_names(list(ast.walk(ast.parse(code)))) == {"_node"}
