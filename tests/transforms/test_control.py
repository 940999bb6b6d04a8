"""`scan`, `cond` and `while_loop`, against the same thing written in Python."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import brograph as bg
from brograph.debug.check import check
from brograph.debug.html import graph_page
from brograph.debug.profile import profile
from brograph.ir.text import parse_graph, print_graph
from brograph.runtime.plan import Operation
from brograph.tensor import trees


@pytest.fixture(params=["compiled", "eager"])
def mode(request):
    with bg.options(eager=request.param == "eager"):
        yield


def draw(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) / 2).astype(dtype)


def assert_close(got, expected, tolerance=1e-5):
    for first, second in zip(trees.leaves(got), trees.leaves(expected), strict=True):
        assert_allclose(np.asarray(first), np.asarray(second), tolerance, tolerance, strict=True)


def python_scan(fn, carry, xs, reverse=False):
    ys = [None] * xs.shape[0]
    for number in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[number] = fn(carry, xs[number])
    return carry, bg.stack(ys)


def recurrent(h, xs, w, scan=bg.scan, reverse=False):
    def step(h, x):
        h = bg.tanh(h @ w + x)
        return h, h * 2

    return scan(step, h, xs, reverse=reverse)


def numpy_recurrent(h, xs, w, reverse=False):
    ys = np.empty_like(xs)
    for number in range(len(xs))[:: -1 if reverse else 1]:
        h = np.tanh(h @ w + xs[number])
        ys[number] = h * 2
    return h, ys


def plan_of(program):
    return program.parts.runnable.executable.code.plan


H, W = draw(2, 19), draw(19, 19)
SPECS = H, bg.Spec(("steps", 2, 19), bg.float32)


@pytest.fixture(scope="module")
def program():
    w = bg.asarray(W)
    return bg.compile(lambda h, xs: recurrent(h, xs, w), *SPECS)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_scan_is_a_loop_over_rows(steps, reverse, mode):
    arguments = H, draw(steps, 2, 19), W
    expected = numpy_recurrent(*arguments, reverse)
    assert_close(recurrent(*map(bg.asarray, arguments), reverse=reverse), expected)
    assert_close(bg.jit(recurrent)(*arguments, reverse=reverse), expected)


def test_carries_rows_and_results_are_trees(mode):
    def step(carry, x):
        new = {"sum": carry["sum"] + x[0] * x[1]["scale"], "count": carry["count"] + 1}
        return new, [carry["count"], None, x[0] > 0]

    values, scales = draw(4, 3), draw(4)
    carry, ys = bg.scan(step, {"count": 0, "sum": bg.zeros(3)}, (values, {"scale": scales}))
    assert list(carry) == ["count", "sum"] and carry["count"].item() == 4 and ys[1] is None
    assert_close(carry["sum"], scales @ values)
    assert_array_equal(ys[0], range(4))
    assert_array_equal(ys[2], values > 0)


def test_carries_may_swap_repeat_and_stay(mode):
    def step(carry, _):
        a, b, c, d, same = carry
        return (b, a + b, d, c.T, same), (a, a)

    start, square = bg.asarray(1), draw(5, 5)
    (a, b, c, d, same), (first, second) = bg.scan(step, (start, start, square, -square, square), length=6)
    assert (a.item(), b.item(), start.item()) == (13, 21, 1)
    assert_close((c, d, same), (square.T, -square.T, square), 0)
    assert first.tolist() == second.tolist() == [1, 1, 2, 3, 5, 8]


def test_a_python_number_takes_the_dtype_that_the_body_gives(mode):
    xs = draw(5, dtype=np.float64)
    assert_close(bg.scan(lambda total, x: (total + x, None), 0, xs)[0], xs.sum(), 1e-14)


def test_one_program_serves_every_length(program):
    before = bg.stats().kernels_compiled
    for steps in (0, 1, 7, 3):
        assert_close(program(H, draw(steps, 2, 19)), numpy_recurrent(H, draw(steps, 2, 19), W))
    assert bg.stats().kernels_compiled == before


def test_a_body_may_use_symbolic_lengths(mode):
    def fn(x):
        return bg.scan(lambda c, _: (c + x.shape[0], c.sum()), x, length=x.shape[0] + 1, reverse=True)

    inner = bg.compile(fn, bg.Spec(("n",), bg.float32))
    outer = bg.compile(lambda x: inner(x[1:]), bg.Spec(("m",), bg.float32))
    x = draw(4)
    assert_close(outer(x), (x[1:] + 12, x[1:].sum() + np.float32([27, 18, 9, 0])))


def test_the_work_of_compiling_does_not_grow_with_the_length():
    traces = []

    def fn(xs):
        return bg.scan(lambda c, x: traces.append(None) or (c + x, c), 0.0, xs)

    short, long = (bg.compile(fn, bg.Spec((steps,), bg.float32)) for steps in (10, 200_000))
    assert len(traces) == 2 and len(plan_of(short).steps) == len(plan_of(long).steps)
    assert_array_equal(long(np.ones(200_000, np.float32))[1], np.arange(200_000))


def test_rows_are_written_in_place_and_nothing_is_kept_for_an_unused_gradient(program):
    assert not any(each.operation == Operation.ALLOCATE for each in plan_of(program).steps[0].instructions)


def test_captured_weights_are_folded_and_packed_once():
    w = bg.State(W)

    def fn(h, xs):
        doubled = w.value * 2
        return bg.scan(lambda h, x: (h := bg.tanh(h @ (doubled + w.value) + x), h * 2), h, xs)

    program, xs = bg.compile(fn, *SPECS), draw(3, 2, 19)
    assert [weight.layout is not None for weight in plan_of(program).weights] == [True]
    assert_close(program(H, xs), numpy_recurrent(H, xs, W * 3))
    w.value = -W
    assert_close(program(H, xs), numpy_recurrent(H, xs, W * -3))
    assert_close(pickle.loads(pickle.dumps(program))(H, xs), numpy_recurrent(H, xs, W * -3))


def collatz(n):
    def step(carry):
        n, steps = carry
        return bg.cond(n % 2, lambda n: 3 * n + 1, lambda n: n // 2, n), steps + 1

    return bg.while_loop(lambda carry: carry[0] != 1, step, (n, 0))[1]


def test_loops_and_branches_nest(mode):
    steps = bg.scan(lambda _, n: (None, collatz(n)), None, np.array([1, 2, 6, 27]))[1]
    assert steps.tolist() == [0, 1, 8, 111]


def test_threads_share_the_steps_of_a_body():
    x = draw(300_000)
    with bg.options(threads=2):
        got = bg.while_loop(lambda c: c[0] < 50, lambda c: (c[0] + 1, bg.flip(c[1], axis=0) * -2), (0, x))[1]
        assert_array_equal(got, x * 2.0**50)


def test_a_branch_that_is_not_taken_does_not_run_its_checks(mode):
    table = bg.asarray(draw(5))
    guarded = bg.jit(lambda i: bg.cond(i < 7, lambda: table[i], lambda: 0))
    assert [guarded(np.array(i)).item() for i in (2, 9)] == [draw(5)[2], 0]
    with pytest.raises(IndexError, match="6"):
        guarded(np.array(6))


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_bad_index_in_a_body_leaves_the_states_as_they_were(size, mode):
    total, calls, table = bg.State(bg.zeros(size)), bg.State(0), bg.asarray(np.float32([1, 2, 4]))

    @bg.jit
    def add(ids):
        calls.value += 1
        total.value = bg.scan(lambda c, i: (c + table[i], None), total.value, ids)[0]

    add(np.array([0, 2]))
    with pytest.raises(IndexError, match="17"):
        add(np.array([1, 17]))
    assert calls.value.item() == 1 and set(total.value.tolist()) == {5}


def test_a_state_is_read_in_a_body_and_carried_in_place(mode):
    state = bg.State(np.float32([1, 2]))

    def advance():
        state.value = bg.scan(lambda c, _: (c + state.value, None), state.value, length=2)[0]
        state.value = bg.scan(lambda c, _: (c * 2, None), state.value, length=2)[0]
        state.value = bg.cond(state.value[0] > 100, lambda: -state.value, lambda: state.value)

    advance()
    bg.jit(advance)()
    assert state.value.tolist() == [-144, -288]


def test_a_body_may_call_what_is_jitted_and_a_custom_op(mode):
    double, negate = bg.jit(lambda x: x * 2), bg.custom_op(np.negative, lambda x: x)
    assert negate(bg.scan(lambda c, _: (double(c), None), negate(bg.ones(2)), length=3)[0]).tolist() == [8, 8]
    assert bg.scan(lambda c, _: (negate(double(c)), None), bg.ones(2), length=3)[0].tolist() == [-8, -8]


@pytest.mark.parametrize("wrap", [lambda function: function, bg.jit])
def test_bodies_assign_states(wrap):
    total, odd, asked = bg.State(0), bg.State(0), bg.State(0)

    def add(state, amount):
        state.value += amount

    def step(_, number):
        add(total, number)
        bg.cond(number % 2 == 0, lambda: None, lambda: add(odd, 1))
        return None, total.value

    def goes_on(count):
        add(asked, 1)
        return count < odd.value

    @wrap
    def function(numbers):
        return bg.scan(step, None, numbers)[1], bg.while_loop(goes_on, lambda count: count + 1, 0)

    assert [each.tolist() for each in function(np.array([1, 2, 3]))] == [[1, 3, 6], 2]
    assert [each.tolist() for each in function(np.array([4, 5, 6]))] == [[10, 15, 21], 3]
    assert [state.value.item() for state in (total, odd, asked)] == [21, 3, 7]


def test_a_gradient_follows_a_state_through_a_loop():
    layer = bg.nn.Linear(1, 1, bias=False)
    layer.weight.value = [[3.0]]

    def step(*_):
        layer.weight.value *= layer.weight.value
        return None, None

    def fourth_power():
        bg.scan(step, None, length=2)
        return layer.weight.value.sum()

    assert bg.nn.value_and_grad(layer, fourth_power)()[1]["weight"].item() == 4 * 27


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bg.scan(lambda c, x: (c[1:], x), H, W), ValueError, r"float32\[2, 19\] like init.* float32\[1, 19\]"),
        (lambda: bg.scan(lambda c, x: ({"h": c["h"] > 0}, x), {"h": H}, W), TypeError, r"carry at 'h' .* bool"),
        (lambda: bg.scan(lambda c, x: ((c, c), x), H, W), TypeError, "but it is a tuple of 2"),
        (lambda: bg.scan(lambda c, x: c, H, W), TypeError, r"a pair \(carry, y\)"),
        (lambda: bg.scan(lambda c, x: (c, x), H, (H, W)), ValueError, "2 and 19"),
        (lambda: bg.scan(lambda c, x: (c, x), H), ValueError, "xs, or a length"),
        (lambda: bg.scan(lambda c, x: (c, x), H, length=-1), ValueError, "negative"),
        (lambda: bg.scan(lambda c, x: (c, x), H, 1.0), ValueError, "0-d"),
        (lambda: bg.scan(lambda c, x: (c, x.item()), H, draw(3)), TypeError, "has no value here"),
        (lambda: bg.while_loop(lambda c: c > 0, lambda c: c, H), ValueError, r"0-d tensor, but it is bool\[2, 19\]"),
        (lambda: bg.while_loop(lambda c: c, lambda c: c, 1.0), TypeError, "must be a bool"),
        (lambda: bg.cond(True, lambda: H, lambda: W[0]), ValueError, "like that of true_fn"),
        (lambda: bg.grad(lambda x: bg.while_loop(lambda c: c < 9, bg.exp, x))(1.0), TypeError, "while_loop"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def loss_with(scan, reverse=False):
    def loss(h, xs, w):
        last, ys = recurrent(h, xs, w, scan, reverse)
        return (last * last).sum() + bg.sin(ys).sum()

    return loss


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_a_scan_is_that_of_the_unrolled_loop(reverse, mode):
    arguments = H, draw(4, 2, 19), W
    with bg.options(eager=True):
        expected = bg.realize(bg.value_and_grad(loss_with(python_scan, reverse), (0, 1, 2))(*arguments))
    program = bg.compile(bg.value_and_grad(loss_with(bg.scan, reverse), (0, 1, 2)), *SPECS, W)
    assert_close(program(*arguments), expected, 1e-4)
    assert_close(program(H, draw(0, 2, 19), W)[1], (2 * H, draw(0, 2, 19), W * 0))


def test_gradients_nest_and_pass_through_nested_bodies(mode):
    def twice(scan, cond):
        def loss(w):
            def inner(c, x):
                return cond(x > 0, lambda: bg.sin(c * w) + x, lambda: c * w * w), c

            def outer(c, row):
                c, ys = scan(inner, c, row)
                return c, (ys * ys).sum()

            last, ys = scan(outer, w, bg.asarray(draw(2, 3, dtype=np.float64)))
            return last + ys.sum()

        return bg.realize(bg.value_and_grad(bg.grad(loss))(np.array(0.7)))

    with bg.options(eager=True):
        expected = twice(python_scan, lambda pred, first, second: first() if pred.item() else second())
    assert_close(twice(bg.scan, bg.cond), expected, 1e-12)


def test_what_the_result_does_not_depend_on_adds_no_nan_to_a_gradient(mode):
    def loss(w):
        (total, _), _ = bg.scan(lambda c, _: ((c[0] + w, bg.sqrt(c[1] * w)), None), (0.0, 0.0), length=3)
        return total + bg.cond(w > 0, lambda: w * w, lambda: bg.sqrt(-w))

    assert bg.grad(loss)(2.0).item() == 7


def test_a_body_may_have_a_custom_gradient_and_read_a_parameter(mode):
    clipped = bg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g * bg.asarray(np.float32([1, 0])),))
    model = bg.nn.Embedding(3, 2)

    def loss():
        return bg.scan(lambda c, i: (c + clipped(model(i)), None), bg.zeros(2), np.array([2, 0, 2]))[0].sum()

    assert bg.jit(bg.nn.value_and_grad(model, loss))()[1]["weight"].tolist() == [[1, 0], [0, 0], [2, 0]]


def test_an_artifact_holds_its_loops(program, tmp_path, mode):
    program.save(tmp_path / "scan.bgx")
    assert_close(bg.load(tmp_path / "scan.bgx")(H, draw(4, 2, 19)), numpy_recurrent(H, draw(4, 2, 19), W))


def test_text_holds_nested_bodies():
    with bg.options(eager=True):
        nested = bg.compile(lambda ns: bg.scan(lambda _, n: (None, collatz(n)), None, ns), bg.Spec(("n",), bg.int64))
    graph = nested.graph
    text = print_graph(graph, sources=True)
    assert parse_graph(text).structure == graph.structure
    assert parse_graph(text, bound={"n": 3}).outputs[0].shape == (3,)
    for old, new, message in [
        ("} {", "}", "expected '} {'"),
        (" {\n", "\n", "must end with"),
        ("scanned=1", "scanned=0", "must take the operands"),
    ]:
        with pytest.raises(bg.FormatError, match=message):
            parse_graph(text.replace(old, new, 1))


def test_the_debugger_takes_a_loop_as_one_step(program):
    xs = draw(60, 2, 19)
    assert check(program, H, xs).agrees
    inside = [each for each in profile(program, H, xs, seconds=0).kernels if each.turns == 60]
    assert len({each.number for each in inside}) == 1 and "matmul" in {each.kind for each in inside}
    assert "matmul" in graph_page(program.graph, "scan")
    assert "    # 0: " in bg.dump(recurrent(*map(bg.asarray, (H, xs, W)))[0], "kernels")


def test_a_recurrent_weights_gradient_is_one_product_after_the_scan(mode):
    def step(weight, h, x):
        return (h := bg.tanh(bg.linear(h, weight) + x)), h

    def scanned(weight, xs):
        return bg.sum(bg.scan(lambda h, x: step(weight, h, x), bg.ones((2, 12)), xs)[1] ** 2)

    def unrolled(weight, xs):
        h, total = bg.ones((2, 12)), 0
        for row in range(xs.shape[0]):
            h, y = step(weight, h, xs[row])
            total = total + bg.sum(y**2)
        return total

    weight, xs = bg.asarray(draw(12, 12)), bg.asarray(draw(5, 2, 12))
    assert "float32[10, 12]" in bg.dump(bg.grad(scanned)(weight, xs))
    # One in each loop and that one: the way back reads the product that the way there has kept.
    assert bg.dump(bg.grad(scanned)(weight, xs), "kernels").count("matmul kernel") == 3
    assert_close(bg.grad(scanned)(weight, xs), bg.grad(unrolled)(weight, xs))
    assert_array_equal(bg.grad(scanned)(weight, xs[:0]), np.zeros((12, 12)))
