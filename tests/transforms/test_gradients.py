"""`grad`, `value_and_grad` and `vjp`: how they nest and compose, what they refuse, and the graphs that they make."""

import threading

import numpy as np
import pytest

import brograph as bg
from brograph.compiler.listing import kernel_summaries
from brograph.tensor.lazy import pending_graph
from brograph.tensor.trees import leaves
from brograph.transforms.gradients import value_and_state_grads

X = np.float32([1, -2, 3])
generator = np.random.default_rng(0)


def normal(*shape):
    return generator.standard_normal(shape).astype(np.float32)


def cubes(x):
    return (x * x * x).sum()


@pytest.fixture
def eager():
    with bg.options(eager=True):
        yield


def kernels(tree):
    graph, _, _ = pending_graph([tensor._node for tensor in leaves(tree)])
    return kernel_summaries(graph)


def operations(tree, stage="common"):
    lines = bg.dump(tree, stage).splitlines()
    return [line.split(" = ")[1].split("(")[0] for line in lines if " = " in line]


SYMBOLIC = bg.Spec(("n",), "float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: bg.grad(cubes),
        lambda: bg.jit(bg.grad(cubes)),
        lambda: bg.grad(bg.jit(cubes)),
        lambda: bg.compile(bg.grad(cubes), SYMBOLIC),
        lambda: bg.grad(bg.compile(cubes, SYMBOLIC)),
        lambda: bg.jit(bg.grad(bg.compile(cubes, SYMBOLIC))),
    ],
)
def test_it_composes_with_jit_and_compile(make):
    function = make()
    assert function(X).tolist() == [3, 12, 27]
    assert function(X[:2]).tolist() == [3, 12]


@pytest.mark.parametrize("wrap", [bg.jit, lambda f: bg.compile(f, X)])
def test_a_function_that_has_run_natively_is_still_differentiated(wrap):
    function = wrap(cubes)
    assert function(X).item() == 20
    assert bg.grad(function)(X).tolist() == [3, 12, 27]


@pytest.mark.usefixtures("eager")
class TestMeaning:
    def test_arguments_are_trees_chosen_by_position(self):
        def loss(parameters, x, *, scale):
            return (parameters["w"] * x).sum() * scale + parameters["b"][0]

        parameters = {"w": X, "b": [2.0, None], "unused": X}
        value, (by_x, by_parameters) = bg.value_and_grad(loss, (-1, 0))(parameters, X + 1, scale=2)
        assert value.item() == 34 and by_x.tolist() == [2, -4, 6]
        assert by_parameters["w"].tolist() == [4, -2, 8] and by_parameters["unused"].tolist() == [0, 0, 0]
        assert by_parameters["b"][0].item() == 1 and by_parameters["b"][1] is None

    def test_aux_is_passed_through(self):
        (value, aux), gradient = bg.value_and_grad(lambda x: (cubes(x), {"tag": "a"}), has_aux=True)(X)
        assert (value.item(), aux, gradient.tolist()) == (20, {"tag": "a"}, [3, 12, 27])
        assert bg.grad(lambda x: (cubes(x), x * 2), has_aux=True)(X)[1].tolist() == [2, -4, 6]

    def test_uses_of_one_tensor_are_told_apart(self):
        x = bg.asarray(X)
        doubled = x * 2
        assert [each.tolist() for each in bg.grad(lambda a, b: (a * b * b).sum(), (0, 1))(x, x)] == [
            [1, 4, 9],
            [2, 8, 18],
        ]
        assert bg.grad(lambda a: (a * x * doubled).sum())(x).tolist() == [2, 8, 18]
        assert bg.grad(lambda a: (a * x).sum())(doubled).tolist() == [1, -2, 3]

    def test_it_nests(self):
        assert bg.grad(bg.grad(bg.grad(lambda x: x * x * x * x)))(2.0).item() == 48
        assert bg.grad(lambda x: x * bg.grad(lambda y: x + y)(x))(5.0).item() == 1
        assert bg.grad(lambda x: bg.grad(lambda y: x * x * y)(1.0))(5.0).item() == 10
        assert bg.jit(lambda x: bg.grad(lambda y: (x * y).sum())(x))(X).tolist() == [1, -2, 3]

    def test_values_may_be_read_inside_the_function(self):
        def loss(x):
            squares = (x * x).realize()
            frozen = bg.stop_gradient(x).realize()
            total = (squares[x > 0] * frozen[x > 0]).sum()
            return total if total.item() > 0 else -total

        assert bg.grad(loss)(X).tolist() == [2, 0, 18]
        assert bg.grad(lambda x: bg.grad(lambda y: cubes(y.realize()).realize())(x).realize().sum())(X).tolist() == [
            6,
            -12,
            18,
        ]

    def test_another_thread_may_realize_a_value(self):
        def loss(x):
            total = cubes(x)
            thread = threading.Thread(target=total.realize)
            thread.start()
            thread.join()
            return total

        assert bg.grad(loss)(X).tolist() == [3, 12, 27]

    def test_a_pullback_outlives_realizing_and_can_be_reused(self):
        result, pullback = bg.vjp(lambda x, y: {"e": bg.exp(x) * y, "i": bg.argmax(x), "y": y}, X, 2.0)
        bg.realize(result)
        by_x, by_y = pullback({"y": 1.0, "i": None, "e": np.ones(3, np.float32)})
        np.testing.assert_allclose(by_x, 2 * np.exp(X), rtol=1e-6)
        np.testing.assert_allclose(by_y, np.exp(X).sum() + 1, rtol=1e-6)
        assert [each.tolist() for each in pullback({"y": 3.0, "i": 0, "e": None})] == [[0, 0, 0], 3]

    @pytest.mark.parametrize("wrap", [lambda f: f, bg.jit])
    def test_states_may_be_read_and_assigned(self, wrap):
        state = bg.State(X)

        def loss(x):
            state.value = state.value * x
            return state.value.sum()

        step = wrap(bg.grad(loss))
        assert [step(X).tolist() for _ in range(2)] == [[1, -2, 3], [1, 4, 9]]
        assert state.value.tolist() == [1, -8, 27]

    @pytest.mark.parametrize("wrap", [lambda f: f, bg.jit])
    def test_gradients_of_states(self, wrap):
        weight, doubled, unused = bg.State(X), bg.State(X), bg.State(X)
        inner = bg.compile(lambda: cubes(weight.value))

        def loss():
            doubled.value = doubled.value * 2
            return inner() + doubled.value.sum()

        value, gradients = wrap(lambda: value_and_state_grads(loss, [weight, doubled, unused, weight]))()
        assert value.item() == 24
        assert [each.tolist() for each in gradients] == [[3, 12, 27], [2, 2, 2], [0, 0, 0], [3, 12, 27]]
        assert (weight.value.tolist(), doubled.value.tolist()) == ([1, -2, 3], [2, -4, 6])

    @pytest.mark.parametrize(
        ("function", "x", "expected"),
        [
            (bg.sigmoid, [-200, 200], [0, 0]),
            (bg.abs, [-1, 0, 1], [-1, 0, 1]),
            (bg.relu, [-1, 0, 1], [0, 0, 1]),
            (bg.softplus, [-1e4, 0, 1e4], [0, 0.5, 1]),
            (bg.gelu, [-1e4, 0, 1e4], [0, 0.5, 1]),
            (bg.max, [3, 1, 3], [0.5, 0, 0.5]),
            (bg.prod, [2, 0, 3], [0, 6, 0]),
            (bg.prod, [0, 0, 3], [0, 0, 0]),
            (lambda x: bg.grad(bg.prod)(x)[0], [0, 0, 3], [0, 3, 0]),
            (lambda x: bg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
            (lambda x: bg.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
            (lambda x: x**0, [0, 2], [0, 0]),
            (lambda x: 0.0**x, [1, 2], [0, 0]),
            (lambda x: bg.round(x) + bg.round(x, straight_through=True), [0.3], [1]),
            (lambda x: x * bg.stop_gradient(x), [3], [3]),
            (lambda x: x * x.astype("int32"), [2.5], [2]),
            (lambda x: bg.log(bg.softmax(x)), [0, -np.inf, 0], [0, 0, 0]),
            (bg.log_softmax, [-np.inf, -np.inf], [0, 0]),
            (lambda x: x[1:1], [1, 2], [0, 0]),
        ],
    )
    def test_gradients_at_edges(self, function, x, expected):
        assert bg.grad(lambda x: function(x).sum())(np.float32(x)).tolist() == expected

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_halves_are_summed_in_float32(self, dtype):
        x = bg.ones((1, 1), dtype=dtype)
        for repeated in (lambda x: bg.broadcast_to(x, (4096, 1)), lambda x: bg.embedding(np.zeros(4096, int), x)):
            gradient = bg.grad(lambda x, repeated=repeated: repeated(x).sum())(x)
            assert (gradient.dtype, gradient.item()) == (x.dtype, 4096)

    def test_slices_add_up_however_they_overlap(self):
        x = normal(6, 9)
        keys = [np.s_[:, :4], np.s_[:, 2:5], np.s_[:, 4:], np.s_[1:3, 7:], np.s_[::-2, 5:0:-1], np.s_[4], np.s_[2, 3]]
        keys += [np.s_[[0, 0, 5]], np.s_[[5, 1]], np.s_[::-1]]
        weights = [normal(*x[key].shape) for key in keys]
        expected = np.zeros_like(x)
        for key, weight in zip(keys, weights, strict=True):
            np.add.at(expected, key, weight)
        gradient = bg.grad(lambda x: sum((x[key] * weight).sum() for key, weight in zip(keys, weights, strict=True)))(x)
        np.testing.assert_allclose(gradient, expected, atol=1e-6)

    def test_long_and_shared_chains_take_linear_time(self):
        def chain(x):
            for _ in range(5000):
                x = -x
            for _ in range(60):
                x = x + x
            return x

        assert bg.grad(chain)(1.0).item() == 2**60

    def test_attention_ignores_what_lies_beyond_the_cache(self):
        q, k, v = normal(2, 3, 4), normal(1, 7, 4), normal(1, 7, 5)
        k[:, 5:], v[:, 5:] = np.nan, np.nan

        def gradients(*tensors):
            options = {"is_causal": True, "kv_len": 5, "softcap": 2.0}
            return bg.grad(lambda *qkv: cubes(bg.scaled_dot_product_attention(*qkv, **options)), (0, 1, 2))(*tensors)

        for whole, filled in zip(gradients(q, k, v), gradients(q, k[:, :5], v[:, :5]), strict=True):
            np.testing.assert_allclose(whole[:, :5], filled, rtol=1e-5, atol=1e-6)
            assert not whole.numpy()[:, 5:].any()


def test_one_program_differentiates_every_length():
    def loss(table, ids):
        h = bg.layer_norm(bg.embedding(ids, table) + table[: ids.shape[0]], 8)
        h = bg.scaled_dot_product_attention(h, h, h[::-1], is_causal=True)
        h = bg.concat([h[1:] - h[:-1], h[:1]])
        return bg.cross_entropy(bg.linear(h, table), ids) + h[::2].mean()

    table = normal(20, 8)
    program = bg.compile(bg.grad(loss), table, bg.Spec(("n",), "int64"))
    for length in (1, 2, 19):
        ids = generator.integers(0, 20, length)
        with bg.options(eager=True):
            expected = bg.grad(loss)(table.astype(np.float64), ids).numpy()
        np.testing.assert_allclose(program(table, ids), expected, rtol=1e-4, atol=1e-5)


class TestGraphs:
    def test_a_frozen_weight_costs_no_product(self):
        x, frozen, trained = normal(32, 16), normal(24, 16), normal(8, 24)
        gradient = bg.grad(lambda w: bg.linear(bg.linear(x, frozen), w).sum())(trained)
        assert operations(gradient).count("matmul") == 2

    def test_a_linear_layer_needs_no_transposed_copy(self):
        _, pullback = bg.vjp(bg.linear, normal(4, 32, 16), normal(24, 16))
        gradients = pullback(normal(4, 32, 24))
        assert {kernel.kind for kernel in kernels(gradients)} == {"matmul"}
        assert operations(gradients).count("permute") == 1

    @pytest.mark.parametrize(
        "function", [bg.softmax, bg.log_softmax, lambda x: bg.layer_norm(x, 256), lambda x: bg.rms_norm(x, 256)]
    )
    def test_row_gradients_are_one_kernel(self, function):
        _, pullback = bg.vjp(function, normal(64, 256))
        assert [kernel.kind for kernel in kernels(pullback(normal(64, 256)))] == ["rows"]

    def test_cross_entropy_and_its_gradient_pass_over_the_logits_once(self):
        both = bg.value_and_grad(bg.cross_entropy)(normal(64, 256), generator.integers(0, 256, 64))
        assert "scatter" not in operations(both)
        assert bg.dump(both, "kernels").count("[64, 256]  # stored") == 1
        assert sum("exp_nonpositive" in kernel.operations for kernel in kernels(both)) == 1

    def test_the_parts_of_a_split_are_concatenated(self):
        _, pullback = bg.vjp(lambda x: bg.split(x, 16, axis=1), normal(8, 48))
        assert operations(pullback([normal(8, 16) for _ in range(3)])) == ["input"] * 3 + ["concat"]

    def test_a_tied_embedding_scatters_into_its_other_gradient(self):
        ids = generator.integers(0, 20, (2, 5))
        found = operations(bg.grad(lambda table: cubes(bg.linear(bg.embedding(ids, table), table)))(normal(20, 8)))
        assert found.count("scatter") == 1 and found[-1] == "scatter"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bg.grad(bg.exp)(X), ValueError, r"exp must return a float scalar, but it returned float32\[3\]"),
        (lambda: bg.grad(bg.argmax)(X), TypeError, r"must return a float scalar, but it returned int64\[\]"),
        (lambda: bg.grad(lambda x: (x, x))(1.0), TypeError, "a tuple of 2; has_aux"),
        (lambda: bg.grad(cubes, has_aux=True)(X), TypeError, r"must return a pair \(result, aux\)"),
        (lambda: bg.grad(cubes)(3), TypeError, r"argument 'x' is an integer \(int64\)"),
        (lambda: bg.vjp(cubes, {"on": X > 0}), TypeError, "argument 'x.on' is a bool"),
        (lambda: bg.grad(cubes)({"name": "a"}), TypeError, "argument 'x.name' must be a tensor, but it is a str"),
        (lambda: bg.grad(cubes, 1)(X), TypeError, "argnums has 1, but the call has 1 positional"),
        (lambda: bg.grad(cubes, (0, -1))(X), ValueError, "each argument once"),
        (lambda: bg.grad(cubes, "x"), TypeError, "argnums must be an int"),
        (lambda: bg.grad(X), TypeError, "needs a function"),
        (lambda: bg.grad(lambda x: bg.compile(lambda: cubes(x))())(X), TypeError, "captures a value that is being"),
        (lambda: bg.vjp(bg.exp, X)[1](X[:2]), ValueError, r"must be float32\[3\], but it is float32\[2\]"),
        (lambda: bg.vjp(bg.exp, X)[1](np.ones(3)), TypeError, r"but it is float64\[3\]"),
        (lambda: bg.vjp(lambda x: (x, x), X)[1]([X]), TypeError, "must be a tuple of 2, but it is a list of 1"),
        (lambda: value_and_state_grads(lambda: 0.0, [bg.State(1, name="step")]), TypeError, "'step'.* is an integer"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
