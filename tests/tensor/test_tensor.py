import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import brograph as bg

DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64"]


class Producer:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_array_keeps_its_type(dtype):
    source = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = bg.asarray(source)
    assert (tensor.shape, tensor.dtype, tensor.ndim, tensor.size, len(tensor)) == ((2, 3), source.dtype, 2, 6, 2)
    assert tensor.tolist() == source.tolist()
    assert dtype in repr(tensor)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, "bool"),
        (3, "int64"),
        (0.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        (range(3), "int64"),
        ([np.sqrt(4.0), 1.0], "float32"),
        (np.float64(0.5), "float64"),
        ([np.zeros(2), np.ones(2)], "float64"),
    ],
)
def test_python_data_takes_the_default_dtypes(value, dtype):
    tensor = bg.asarray(value)
    assert tensor.dtype == dtype
    assert_array_equal(tensor.numpy(), np.asarray(value))


def test_a_dtype_is_applied_without_passing_through_another():
    assert bg.asarray(0.1, dtype="float64").item() == 0.1
    assert bg.asarray([2**64 - 1, 1], dtype="uint64").tolist() == [2**64 - 1, 1]
    assert bg.asarray(1 + 2**-8 + 2**-40, dtype="bfloat16").item() == 1 + 2**-7
    assert bg.asarray(np.array([1.9, -1.9], ">f4"), dtype="int8").tolist() == [1, -1]
    assert bg.asarray(bg.asarray([1.5]), dtype="int32").tolist() == [1]
    assert bg.asarray([2**70, 0.5], dtype="float32").tolist() == [2**70, 0.5]
    assert bg.asarray(1e300).item() == np.inf


@pytest.mark.parametrize("copied", [True, False])
@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, unaligned, Producer, lambda a: a.astype(">f4"), lambda a: a[::-1].copy()[::-1], np.matrix],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_any_layout_is_read(layout, copied):
    source = np.arange(12, dtype=np.float32).reshape(3, 4)
    tensor = bg.asarray(layout(source), copy=copied)
    assert tensor.dtype == np.float32
    assert_array_equal((tensor + 1).numpy(), source + 1)


def test_data_is_copied_unless_sharing_is_asked_for():
    source = np.ones(4, np.float32)
    copied, shared = bg.asarray(source), bg.asarray(source, copy=False)
    assert np.shares_memory(shared.numpy(), source)
    assert not np.shares_memory(shared.reshape(2, 2).numpy(), source)
    source[0] = 5
    assert copied.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("value", "options", "error", "message"),
    [
        ("1.5", {"dtype": "float32"}, TypeError, "this str"),
        (None, {}, TypeError, "NoneType"),
        (np.zeros(2, "datetime64[s]"), {}, TypeError, "unsupported dtype"),
        ([1], {"dtype": "float17"}, TypeError, "float17"),
        ([[1], [2, 3]], {}, ValueError, "inhomogeneous"),
        ([300], {"dtype": "int8"}, ValueError, "300"),
    ],
)
def test_bad_data_is_refused(value, options, error, message):
    with pytest.raises(error, match=f"asarray: .*{message}"):
        bg.asarray(value, **options)


def test_views_are_read_only_and_copies_are_not():
    for tensor in (bg.asarray([1.0, 2.0]), bg.asarray([0.0, 1.0]) + 1, bg.jit(lambda x: x + 1)(np.float32([0, 1]))):
        for view in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor, copy=False)):
            assert not view.flags.writeable
            assert np.shares_memory(view, tensor.numpy())
        np.array(tensor)[0] = 9
        assert tensor.tolist() == [1, 2]
        assert np.asarray(tensor, dtype=np.int8).dtype == np.int8


def test_a_dlpack_consumer_gets_a_copy_unless_it_asks_for_a_view():
    tensor = bg.asarray([1.0, 2.0])

    class Legacy(Producer):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    for taken in (np.from_dlpack(Legacy(tensor)), np.from_dlpack(tensor)):
        assert taken.tolist() == [1, 2]
        assert not np.shares_memory(taken, tensor.numpy())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses_dlpack(dtype):
    tensor = bg.asarray([[0, 1, 3]], dtype=dtype)
    crossed = bg.asarray(Producer(tensor), copy=False)
    assert (crossed.dtype, crossed.tolist()) == (tensor.dtype, tensor.tolist())
    assert not np.shares_memory(crossed.numpy(), tensor.numpy())


def test_one_element_becomes_a_python_number():
    assert (float(bg.asarray([[2.5]])), int(bg.asarray(2.5)), bool(bg.asarray(0))) == (2.5, 2, False)
    assert type(bg.asarray(1.5, dtype="bfloat16").item()) is float
    assert "abc"[bg.asarray(1)] == "b"
    assert f"{bg.asarray(0.126):.2f}" == "0.13"
    pair = bg.asarray([1, 2])
    for convert, error in ((bool, ValueError), (bg.Tensor.item, ValueError), (float, TypeError), (int, TypeError)):
        with pytest.raises(error, match=r"one element, but got shape \(2,\)"):
            convert(pair)
    with pytest.raises(TypeError, match="0-d integer"):
        range(bg.asarray(2.0))
    with pytest.raises(TypeError, match="0-d"):
        len(bg.asarray(2.0))


def test_repr_shows_the_values():
    assert repr(bg.asarray([1.0, 2.0]) + 1) == "Tensor([2., 3.], dtype=float32)"
    assert "shape=(0, 3)" in repr(bg.asarray(np.zeros((0, 3))))


def test_numpy_on_the_left_gives_a_tensor():
    tensor = bg.asarray([1.0, 2.0])
    for result in (np.float32([1, 1]) + tensor, np.float64(1) + tensor):
        assert isinstance(result, bg.Tensor)
        assert (result.dtype, result.tolist()) == (np.float32, [2, 3])


def test_tensors_hash_by_identity():
    first, second = bg.asarray([1.0, 2.0]), bg.asarray([1.0, 2.0])
    assert {first: 1, second: 2}[second] == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_pending_tensor_can_be_copied(duplicate):
    assert duplicate(bg.asarray([1.0, 2.0]) + 1).tolist() == [2, 3]
    assert duplicate(bg.asarray(1.5, dtype="bfloat16")).dtype == "bfloat16"
