"""What earlier releases stored still opens, and computes what it did. `kept/make.py` made the files."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
from graphs import run_compiled, run_eager
from kept import make

import brograph as bg
from brograph import nn
from brograph.ir.node import PRIMITIVES
from brograph.ir.text import parse_graph

FOLDERS = sorted(file.parent for file in (Path(__file__).parents[1] / "kept").glob("*/expected.npz"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def unpickled(folder, name):
    return pickle.loads(gzip.decompress((folder / f"{name.replace(' ', '-')}.pickle.gz").read_bytes()))


def stored(folder, name):
    with np.load(folder / "expected.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith(f"{name}/")]


def assert_as_stored(folder, name, values, tolerance=1e-5):
    for number, (value, expected) in enumerate(zip(values, stored(folder, name), strict=True)):
        found = make.as_stored(value)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), number
        if found.dtype.kind in "fc":
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=str(number))
        else:
            np.testing.assert_array_equal(found, expected, str(number))


def graph_in(folder):
    return parse_graph(gzip.decompress((folder / "primitives.ir.gz").read_bytes()).decode())


def test_every_primitive_is_in_a_kept_graph():
    kept = {node.name for folder in FOLDERS for node in graph_in(folder).nodes}
    # Neither a tensor's values nor a Python function can be written as text.
    assert PRIMITIVES.keys() - kept == {"constant", "custom"}


@pytest.mark.parametrize("run", [run_eager, pytest.param(run_compiled, marks=pytest.mark.slow)])
def test_the_graph_of_every_primitive_computes_what_it_did(folder, run):
    graph = graph_in(folder)
    inputs = [array.astype(node.dtype) for node, array in zip(graph.inputs, stored(folder, "inputs"), strict=True)]
    assert_as_stored(folder, "outputs", run(graph, inputs))


def test_tensors_states_and_specs(folder):
    tensors = unpickled(folder, "tensors")
    assert [str(each.dtype) for each in tensors] == ["float32", "bfloat16", "int8", "bool"]
    assert_as_stored(folder, "tensors", tensors, 0)
    state = unpickled(folder, "state")
    assert isinstance(state, bg.State) and state.name == "rows"
    assert_as_stored(folder, "state", [state.value], 0)
    assert unpickled(folder, "spec") == bg.Spec(("batch", 4), "float16", "x")


def test_quantized_tensors(folder):
    tensors = unpickled(folder, "quantized")
    assert [each.format for each in tensors] == make.FORMATS
    with bg.options(eager=True):
        assert_as_stored(folder, "quantized", map(bg.dequantize, tensors), 0)


@pytest.mark.parametrize("name", make.ARGUMENTS)
def test_modules(folder, name):
    with bg.options(eager=True):
        assert_as_stored(folder, name, make.use_module(name, unpickled(folder, name)))


def test_every_layer_is_among_the_modules():
    layers = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    assert layers - make.ARGUMENTS.keys() == {"Module"}


def test_a_jitted_module_follows_its_mode(folder):
    model = unpickled(folder, "Dropout")
    jitted = bg.jit(model)
    assert model.p == 0.3 and not np.array_equal(jitted(make.ROWS).numpy(), make.ROWS)
    model.eval()
    np.testing.assert_array_equal(jitted(make.ROWS).numpy(), make.ROWS)


@pytest.mark.parametrize("name", make.OPTIMISERS)
def test_an_optimiser_goes_on_training_its_module(folder, name):
    pair = unpickled(folder, name)
    nn.seed(2)
    with bg.options(eager=True):
        assert_as_stored(folder, name, make.train(*pair))


def test_a_checkpoint_resumes(folder):
    pair = make.trainer("Adam")
    nn.load_checkpoint(folder / "checkpoint.safetensors", *pair)
    with bg.options(eager=True):
        assert_as_stored(folder, "checkpoint", make.train(*pair))


@pytest.mark.filterwarnings("ignore:.*its graph is compiled")
def test_a_program_keeps_its_state_and_what_reset_restores(folder):
    assert_as_stored(folder, "program", make.use_program(unpickled(folder, "program")))
