"""Every primitive's samples: against their NumPy reference, finite differences, and a loop over a batch."""

import numpy as np
import pytest
from graphs import Draw, assert_same, run_compiled, run_eager

from brograph.ir import autodiff, batching, dtypes
from brograph.ir.graph import Graph, in_order, verify
from brograph.ir.node import PRIMITIVES, Kind
from brograph.ir.tangents import Pushforward

SAMPLED = [name for name, primitive in PRIMITIVES.items() if primitive.samples]
# Their gradients are by design not those of their values.
REDEFINED = {"stop_gradient", "straight_through", "integer_matmul", "indexed_integer_matmul"}
# No forward graph has these: they are made by a pass.
NEVER_FORWARD = {"short_matmul", "depthwise", "planar", "pool", "to_tiles", "from_tiles"}
# They have no float64 form, and a test of their own.
FLOAT32_ONLY = {"quantized_matmul", "indexed_quantized_matmul"}
STEP = 1e-6


def float_samples(name, draw):
    """The samples that give floats and take some."""
    return [
        node
        for node in PRIMITIVES[name].samples(draw)
        if node.dtype in dtypes.FLOATS and any(operand.dtype in dtypes.FLOATS for operand in node.operands)
    ]


DIFFERENTIABLE = [name for name in SAMPLED if name not in NEVER_FORWARD and float_samples(name, Draw())]


@pytest.mark.parametrize("name", SAMPLED)
def test_compiled_samples_match_the_reference(name):
    draw = Draw()
    nodes = PRIMITIVES[name].samples(draw)
    graph = Graph(tuple(draw.arrays), tuple(nodes))
    verify(graph)
    arrays = list(draw.arrays.values())
    assert_same(run_compiled(graph, arrays), run_eager(graph, arrays))


def test_every_primitive_that_computes_has_samples():
    unsampled = {
        name for name, each in PRIMITIVES.items() if not each.samples and each.kind not in (Kind.LEAF, Kind.EAGER)
    }
    assert unsampled == {"empty", "custom_gradient", "scan", "cond", "recomputed", "rounded_matmul"}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_primitive_of_floats_has_a_gradient_rule(name):
    assert PRIMITIVES[name].gradient or PRIMITIVES[name].decompose


def float_inputs(nodes):
    return [node for node in in_order(nodes) if node.name == "input" and node.dtype in dtypes.FLOATS]


def in_float64(node, draw):
    """The sample with every float a `float64`. Its new inputs are added to `draw`."""
    new = {}
    for each in in_order([node]):
        attributes = each.attributes
        if getattr(attributes, "dtype", None) in dtypes.FLOATS:
            attributes = attributes._replace(dtype=dtypes.float64)
        new[each] = each.primitive.make(tuple(new[operand] for operand in each.operands), attributes)
        if each.name == "input":
            draw.arrays[new[each]] = draw.arrays[each].astype(new[each].dtype)
    return new[node]


def evaluate(nodes, arrays):
    return run_eager(Graph(tuple(arrays), tuple(nodes)), list(arrays.values()))


def checked_gradients(outputs, draw):
    """The gradients for random cotangents, each compared with central differences in random directions."""
    variables = float_inputs(outputs)
    cotangents = [draw(output.shape, "float64") for output in outputs]
    gradients = autodiff.gradients(outputs, variables, cotangents)
    verify(Graph(tuple(draw.arrays), tuple(gradients)))
    for variable, gradient in zip(variables, evaluate(gradients, draw.arrays), strict=True):
        for direction in draw.rng.standard_normal((2, *variable.shape)):
            ahead, behind = (
                evaluate(outputs, draw.arrays | {variable: np.asarray(draw.arrays[variable] + step * direction)})
                for step in (STEP, -STEP)
            )
            changes = zip(cotangents, ahead, behind, strict=True)
            expected = sum(np.sum(draw.arrays[g] * (high - low)) for g, high, low in changes) / (2 * STEP)
            assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-5, abs=1e-6), (outputs, variable)
    return gradients


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name not in REDEFINED | FLOAT32_ONLY])
def test_first_and_second_gradients_match_finite_differences(name):
    draw = Draw()
    for sample in float_samples(name, draw):
        node = in_float64(sample, draw)
        if not np.isfinite(evaluate([node], draw.arrays)[0]).all():
            # Logarithms, roots and powers are sampled outside their domains too.
            draw.arrays |= {each: np.abs(draw.arrays[each]) + 0.1 for each in float_inputs([node])}
        checked_gradients(checked_gradients([node], draw), draw)


@pytest.mark.parametrize("name", sorted(FLOAT32_ONLY))
def test_the_gradient_of_a_quantized_product_is_its_transpose(name):
    draw = Draw()
    for sample in float_samples(name, draw):
        x, cotangent = sample.operands[0], draw(sample.shape)
        y, gradient = evaluate([sample, *autodiff.gradients([sample], [x], [cotangent])], draw.arrays)
        np.testing.assert_allclose(np.sum(gradient * draw.arrays[x]), np.sum(y * draw.arrays[cotangent]), rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if PRIMITIVES[name].gradient])
def test_gradients_have_their_operands_types(name):
    draw = Draw()
    for sample in float_samples(name, draw):
        variables = float_inputs([sample])
        gradients = autodiff.gradients([sample], variables, [draw(sample.shape, sample.dtype)])
        verify(Graph(tuple(draw.arrays), tuple(gradients)))
        assert [(each.shape, each.dtype) for each in gradients] == [(each.shape, each.dtype) for each in variables]


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name not in REDEFINED | FLOAT32_ONLY])
def test_tangents_are_the_transposes_of_gradients(name):
    draw = Draw()
    for sample in float_samples(name, draw):
        node = in_float64(sample, draw)
        if not np.isfinite(evaluate([node], draw.arrays)[0]).all():
            draw.arrays |= {each: np.abs(draw.arrays[each]) + 0.1 for each in float_inputs([node])}
        variables, cotangent = float_inputs([node]), draw(node.shape, "float64")
        directions = [draw(each.shape, "float64") for each in variables]
        tangents = autodiff.or_zeros(Pushforward([node], variables)(directions), [node])
        tangent, *gradients = evaluate([*tangents, *autodiff.gradients([node], variables, [cotangent])], draw.arrays)
        expected = sum(np.sum(g * draw.arrays[each]) for g, each in zip(gradients, directions, strict=True))
        assert np.sum(tangent * draw.arrays[cotangent]) == pytest.approx(expected, rel=1e-9, abs=1e-9)


def test_only_what_passes_make_has_no_batching_rule():
    without = {name for name, each in PRIMITIVES.items() if not each.batch and each.kind is not Kind.LEAF}
    have_no_operand, are_read_apart = {"full", "empty", "iota"}, {"result", "measure"}
    assert without - have_no_operand - are_read_apart == NEVER_FORWARD | {"byte_matmul", "shorten"}


def operand_choices(node):
    """Each operand alone, and all together, but never a quantised matrix."""
    is_packed = "format" in getattr(node.attributes, "_fields", ())
    free = [n for n, each in enumerate(node.operands) if not (is_packed and each.dtype == dtypes.uint8)]
    # Codes go with their own sums.
    return [tuple(free)] if "integer_matmul" in node.name else dict.fromkeys([*((n,) for n in free), tuple(free)])


@pytest.mark.parametrize("name", [name for name in SAMPLED if PRIMITIVES[name].batch])
def test_batching_matches_a_loop(name):
    draws = [Draw(seed) for seed in range(3)]
    for number, nodes in enumerate(zip(*(PRIMITIVES[name].samples(draw) for draw in draws), strict=True)):
        node, examples = (
            nodes[0],
            [evaluate(each.operands, draw.arrays) for each, draw in zip(nodes, draws, strict=True)],
        )
        choices = operand_choices(node)
        for chosen in choices:
            draw, is_batched = Draw(), [n in chosen for n in range(len(node.operands))]
            ones = [draw(each.shape, each.dtype) for each in node.operands]
            single = node.primitive.make(tuple(ones), node.attributes)
            rows = [[own[n] if flag else examples[0][n] for n, flag in enumerate(is_batched)] for own in examples]
            expected = np.stack([evaluate([single], dict(zip(ones, row, strict=True)))[0] for row in rows])

            arrays = [np.stack(each) if flag else each[0] for *each, flag in zip(*rows, is_batched, strict=True)]
            inputs = [draw(each.shape, each.dtype) for each in arrays]
            values = list(map(batching.Value, inputs, is_batched))
            (result,) = batching.mapped(
                lambda xs, node=node: [node.primitive.make(tuple(xs), node.attributes)], values, 3
            )
            verify(graph := Graph(tuple(inputs), (result.batched(3),)))
            is_compiled = number == 0 and PRIMITIVES[name].kind not in (Kind.ELEMENTWISE, Kind.COMPOSITE)
            assert_same((run_compiled if is_compiled else run_eager)(graph, arrays), [expected], 1e-4)
