import numpy as np
import pytest

import brograph as bg

X = np.float32([3, 1, 2])
sort = bg.custom_op(np.sort, lambda x: x)


@pytest.mark.parametrize("wrap", [lambda f: f, bg.jit, lambda f: bg.compile(f, bg.Spec(("n",), "float32"))])
def test_it_runs_between_other_ops(wrap):
    function = wrap(lambda x: sort(bg.negative(x)) + 1)
    before = bg.stats().eager_ops
    assert function(X).tolist() == [-2, -1, 0]
    assert bg.stats().eager_ops > before


def test_several_results_come_from_one_call():
    calls = []

    def differences(x, scale):
        calls.append(x.shape)
        return np.diff(x) * scale, np.argmax(x)

    op = bg.custom_op(differences, lambda x, scale: (bg.Spec((x.shape[0] - 1,), x.dtype), ((), "int64")))
    program = bg.compile(lambda x: op(x, 2.0), bg.Spec(("n",), "float32"))
    assert [result.tolist() for result in program(X)] == [[-4, 2], 0]
    assert calls == [(3,)]
    with pytest.raises(ValueError, match="differences: its infer function gave a negative length"):
        program(X[:0])


def test_infer_may_give_a_shape_and_a_dtype():
    assert bg.custom_op(np.argsort, lambda x: (x.shape, "int64"))(X).tolist() == [1, 2, 0]


def test_the_function_cannot_change_a_tensor():
    kept = X.copy()
    result = bg.custom_op(lambda x: kept, lambda x: x)(X).realize()
    kept[:] = 0
    assert result.tolist() == [3, 1, 2]
    with pytest.raises(ValueError, match="read-only"):
        bg.jit(bg.custom_op(lambda x: x.fill(0), lambda x: x))(X)


def test_a_broken_promise_is_named():
    with pytest.raises(ValueError, match=r"argsort: returned int64\[3\], but .* promised float32\[3\]"):
        bg.custom_op(np.argsort, lambda x: x)(X).realize()
    with pytest.raises(TypeError, match="sort: its infer function must give a Spec"):
        bg.custom_op(np.sort, lambda x: x.shape)(X)
    with pytest.raises(TypeError, match="needs two functions"):
        bg.custom_op(np.sort, bg.Spec((3,), "float32"))
