"""What earlier releases stored still opens, and computes what it did. `kept/make.py` made the files."""

import gzip
import importlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import run_compiled, run_eager
from kept import make

import brograph as bg
from brograph import nn
from brograph.ir.bodies import nested_nodes
from brograph.ir.node import PRIMITIVES
from brograph.ir.text import parse_graph

FOLDERS = sorted(file.parent for file in (Path(__file__).parents[1] / "kept").glob("*/expected.npz"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def pickle_in(folder, name):
    return folder / f"{name.replace(' ', '-')}.pickle.gz"


def unpickled(folder, name):
    return pickle.loads(gzip.decompress(pickle_in(folder, name).read_bytes()))


def where_kept(names):
    """Runs a test for each name with the newest folder, and with those of the earlier releases that had it."""
    kept = [(folder, name) for folder in FOLDERS[:-1] for name in names if pickle_in(folder, name).exists()]
    kept += [(FOLDERS[-1], name) for name in names]
    return pytest.mark.parametrize(("folder", "name"), kept, ids=lambda each: getattr(each, "name", each))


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
    kept = {node.name for folder in FOLDERS for node in nested_nodes(graph_in(folder))}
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


@where_kept(make.ARGUMENTS)
def test_modules(folder, name):
    with bg.options(eager=True):
        assert_as_stored(folder, name, make.use_module(name, unpickled(folder, name)))


def test_every_layer_is_among_the_modules():
    layers = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    assert layers - make.ARGUMENTS.keys() == {"Module", "ModuleList"}, "a TransformerEncoder holds a ModuleList"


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


@where_kept(["kit"])
def test_groups_schedules_and_an_accumulator_go_on(folder, name):
    with bg.options(eager=True):
        assert_as_stored(folder, name, make.use_training_kit(unpickled(folder, name)))


def test_a_checkpoint_resumes(folder):
    pair = make.trainer("Adam")
    nn.load_checkpoint(folder / "checkpoint.safetensors", *pair)
    with bg.options(eager=True):
        assert_as_stored(folder, "checkpoint", make.train(*pair))


@pytest.mark.filterwarnings("ignore:.*its graph is compiled")
def test_a_program_keeps_its_state_and_what_reset_restores(folder):
    assert_as_stored(folder, "program", make.use_program(unpickled(folder, "program")))


def test_every_public_function_and_class(folder):
    kept, present = unpickled(folder, "names"), make.public_names()
    assert len(kept) > 250 and kept == {key: present[key] for key in kept}


def test_what_functions_gave(folder):
    kept, present = unpickled(folder, "results"), make.results()
    np.testing.assert_array_equal(kept["jitted"](make.ROWS), present["jitted"](make.ROWS))
    with pytest.raises(TypeError, match="custom_vjp relu: give it a gradient rule"):
        bg.grad(kept["custom_vjp"])(1.0)
    assert kept["custom_vjp"](-1.0).item() == 0
    for name in ("unique", "limits", "errors"):
        assert list(map(type, kept[name])) == list(map(type, present[name]))
    assert repr([kept["unique"], kept["limits"]]) == repr([present["unique"], present["limits"]])
    for name in ("info", "unmatched", "stats"):
        assert type(kept[name]) is type(present[name])
    assert kept["unmatched"].missing_keys == ["weight"] and kept["stats"].traces > 0


def test_an_onnx_model(folder):
    pytest.importorskip("onnx")
    [result] = unpickled(folder, "onnx")(make.ROWS[:2])
    np.testing.assert_allclose(result, np.maximum(make.ROWS[:2] @ make.values(4, 4), 0), 1e-5)


def test_a_process_that_has_not_imported_brograph_opens_them(folder):
    script = "import gzip, pickle, sys; print(pickle.load(gzip.open(sys.argv[1])))"
    printed = subprocess.check_output([sys.executable, "-c", script, folder / "state.pickle.gz"], text=True)
    assert printed.startswith("State(")


def test_other_modules_are_still_missing():
    with pytest.raises(ModuleNotFoundError, match="nothing"):
        importlib.import_module("brograph.ops.nothing")


@pytest.mark.filterwarnings("ignore:.*its graph is compiled")
def test_new_pickles_name_only_public_paths(folder):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    names = [file.name.removesuffix(".pickle.gz") for file in folder.glob("*.pickle.gz")]
    objects = [unpickled(folder, name) for name in names if name != "onnx"]
    objects += [make.public_names(), make.results(), make.modules(), *map(make.trainer, make.OPTIMISERS)]
    objects.append(make.training_kit())
    Noting(io.BytesIO(pickle.dumps(objects))).load()
    own = {(module, name) for module, name in named if module.startswith("brograph")}
    public = ("", ".fft", ".random", ".nn", ".optim", ".optim.lr_scheduler")
    assert {module for module, _ in own} == {f"brograph{part}" for part in public}
    assert not [name for _, name in own if name.startswith("_")]
