"""Builds small ONNX models for tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import brograph as bg


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parse(text, opset=21, **initializers):
    """A model from ONNX's text syntax. It may call functions in the domain `local`."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def one_node(op, inputs, outputs=1, opset=21, symbolic=(), **attributes):
    """A model of one node, and its first input. The other inputs are initialisers, or left out where they are None.

    The axes of the first input that `symbolic` lists have no fixed length.
    """
    domain, _, op_type = op.rpartition(".")
    names = ["" if array is None else f"x{number}" for number, array in enumerate(inputs)]
    results = [f"y{number}" for number in range(outputs)] if isinstance(outputs, int) else outputs
    first = inputs[0]
    shape = [f"n{axis}" if axis in symbolic else length for axis, length in enumerate(first.shape)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="only", domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(first.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in zip(names[1:], inputs[1:], strict=True) if name],
    )
    imports = [
        helper.make_opsetid("", opset),
        helper.make_opsetid("com.microsoft", 1),
        helper.make_opsetid("ai.onnx.ml", 3),
    ]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), first


def run_saved(program, folder, *inputs, **by_name):
    """The results of the program's artifact, which must need no eager op and compile nothing."""
    program.save(folder / "saved.bgx")
    before = bg.stats()
    results = bg.load(folder / "saved.bgx", compile=False)(*inputs, **by_name)
    assert (bg.stats().eager_ops, bg.stats().kernels_compiled) == (before.eager_ops, before.kernels_compiled)
    return results


def assert_close(results, expected, share=1e-5):
    """Each result has the expected type, and is within `share` of the largest expected value."""
    for result, wanted in zip(results, expected, strict=True):
        actual, wanted = np.asarray(result), np.asarray(wanted)
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=share * np.abs(wanted.astype(float)).max(initial=0))
