"""Loading and saving weights: values, memory, shards and damaged files."""

import errno
import gc
import json
import mmap
import os
import stat
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from systems import needs_limits, needs_symlinks, resource_limit

from brograph.formats.weights import load_weights, save_weights
from brograph.ir import build, dtypes
from brograph.ir.primitives.products import matmul
from brograph.system.errors import FormatError
from brograph.tensor.tensor import Tensor, asarray

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.integers(-9, 9, (5, 19)).astype(np.float32)
EVERY_KIND = {
    **{name: RANDOM.integers(0, 3, (3, 5)).astype(dtype) for name, dtype in dtypes.BY_NAME.items()},
    "scalar": np.array(1.5, np.float32),
    "empty": np.zeros((2, 0), np.int64),
    'a/"b" é': np.float32([np.nan, -0.0]),
}


def assert_same(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name, expected in arrays.items():
        found = np.asarray(tensors[name])
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def assert_refused(path, cause, culprit=None):
    with pytest.raises(FormatError, match=cause) as caught:
        load_weights(path)
    assert str(caught.value).startswith(f"{culprit or path}: ")


def by_hand(header, data=b""):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_what_is_saved_loads(path):
    save_weights(path, {name: asarray(array) for name, array in EVERY_KIND.items()})
    assert_same(load_weights(str(path)), EVERY_KIND)
    save_weights(path, {})
    assert load_weights(path) == {}


def test_files_pass_to_and_from_the_safetensors_library(path):
    safetensors.numpy.save_file(EVERY_KIND, path, metadata={"format": "pt"})
    assert_same(load_weights(path), EVERY_KIND)
    lazy = Tensor(build.transpose(asarray(MATRIX)._node))
    save_weights(path, {"lazy": lazy, "strided": MATRIX.T, "swapped": MATRIX.T.astype(">f4"), "again": lazy})
    assert_same(safetensors.numpy.load_file(path), dict.fromkeys(["lazy", "strided", "swapped", "again"], MATRIX.T))


def test_tensors_are_read_only_views_of_the_file_and_outlive_it(path):
    save_weights(path, EVERY_KIND)
    tensors = load_weights(path)
    path.unlink()
    gc.collect()
    assert_same(tensors, EVERY_KIND)
    for tensor in tensors.values():
        owner = tensor.numpy()
        with pytest.raises(ValueError, match="WRITEABLE"):
            owner.setflags(write=True)
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        assert isinstance(owner, mmap.mmap)


def test_tensors_at_odd_offsets_compute(path):
    half, end = MATRIX.astype(dtypes.bfloat16), 1 + MATRIX.nbytes
    header = {
        "byte": entry("U8", [1], 0, 1),
        "full": entry("F32", [5, 19], 1, end),
        "half": entry("BF16", [5, 19], end, end + half.nbytes),
    }
    path.write_bytes(by_hand(header, b"\x07" + MATRIX.tobytes() + half.tobytes()))
    tensors = load_weights(path)
    assert tensors["full"].numpy().ctypes.data % 2 == 1
    full, half = tensors["full"]._node, tensors["half"]._node
    np.testing.assert_array_equal(Tensor(full + build.widen(half)).numpy(), 2 * MATRIX)
    np.testing.assert_array_equal(Tensor(matmul(full, build.transpose(half))).numpy(), MATRIX @ MATRIX.T)


def test_any_nonzero_byte_is_true(path):
    path.write_bytes(by_hand({"mask": entry("BOOL", [3], 0, 3)}, bytes([0, 2, 255])))
    assert_same(load_weights(path), {"mask": np.array([False, True, True])})


def test_saving_over_a_mapped_file_loses_nothing(path):
    large = RANDOM.standard_normal(100_000).astype(np.float32)
    save_weights(path, {"large": large, "matrix": MATRIX})
    first = load_weights(path)
    save_weights(path, {"renamed": first["matrix"]})
    assert_same(first, {"large": large, "matrix": MATRIX})
    assert_same(load_weights(path), {"renamed": MATRIX})


@needs_limits
def test_running_out_of_space_leaves_the_old_file_whole(path):
    save_weights(path, {"matrix": MATRIX})
    # Writes past this size fail as they do on a full disk. It is above anything that the test runner writes.
    with resource_limit("FSIZE", 2**24), pytest.raises(OSError, match="too large") as caught:
        save_weights(path, {"large": np.zeros(2**25, np.uint8)})
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert os.listdir(path.parent) == [path.name]
    assert_same(load_weights(path), {"matrix": MATRIX})


def test_a_saved_file_has_the_permissions_of_any_other(path, tmp_path):
    save_weights(path, {"matrix": MATRIX})
    (tmp_path / "other").touch()
    assert stat.filemode(path.stat().st_mode) == stat.filemode((tmp_path / "other").stat().st_mode)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([MATRIX], TypeError, "a dict of tensors, but got list"),
        ({0: MATRIX}, TypeError, "names must be strings"),
        ({"__metadata__": MATRIX}, ValueError, "keeps the name"),
        ({"layer": {"weight": MATRIX}}, TypeError, "'layer' must be a tensor or an array, but got dict"),
        ({"words": np.array(["a"])}, TypeError, "'words'.*unsupported dtype"),
    ],
)
def test_what_cannot_be_saved_is_refused(path, tensors, error, message):
    with pytest.raises(error, match=message):
        save_weights(path, tensors)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>404 Not Found</html>", "not a safetensors, GGUF or .npz file: it starts with b'<html>"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ((2**62).to_bytes(8, "little") + b"{}", r"claims \d+ bytes, but the file has 10"),
        ((2).to_bytes(8, "little") + b"{\xff", "damaged"),
        (by_hand({"x": entry("F32", [4], 0, 16)}, bytes(15)), "cut short"),
        (by_hand({"x": entry("F32", [4], 0, 16)}, bytes(17)), "damaged"),
        (by_hand({"x": entry("F32", [5], 0, 16)}, bytes(16)), "damaged"),
        (by_hand({"x": entry("F32", [-4], 0, 16)}, bytes(16)), "damaged"),
        (by_hand({"x": entry("F32", [2**40, 2**40], 0, 0)}), "damaged"),
        (by_hand({"x": entry("U8", [4], 0, 4), "y": entry("U8", [4], 2, 6)}, bytes(6)), "damaged"),
        (by_hand({"x": entry("U8", [0, 2**63], 0, 0)}), "cannot load 'x'"),
        (by_hand({"x": entry("F8_E4M3", [4], 0, 4)}, bytes(4)), "'x': its dtype, F8_E4M3, is not supported"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_is_named_with_its_cause(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load_weights(path)


SHARDS = {"first": "model-00001-of-00002.safetensors", "second": "model-00002-of-00002.safetensors"}
SHARDED = {"first": MATRIX, "second": -MATRIX}


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    for name, shard in SHARDS.items():
        save_weights(folder / shard, {name: SHARDED[name]})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))
    return index


def test_shards_load_from_their_index_or_their_folder(index):
    assert_same(load_weights(index), SHARDED)
    save_weights(index.parent / "consolidated.safetensors", SHARDED)
    assert_same(load_weights(index.parent), SHARDED)
    index.unlink()
    assert_refused(index.parent, "'first' is in model-00001-of-00002.safetensors and in another file")
    (index.parent / "consolidated.safetensors").rename(index.parent / "._model.safetensors")
    assert_same(load_weights(index.parent), SHARDED)


@needs_symlinks
def test_a_hugging_face_cache_s_symlinks_load(index, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(index.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_same(load_weights(index.parent), SHARDED)


def test_a_shard_may_not_be_named_outside_the_folder(index, path):
    save_weights(path, SHARDED)
    for shard in (f"../{path.name}", str(path), f"x/../../{path.name}", f"..\\{path.name}", "C:x", "\\\\a\\b"):
        index.write_text(json.dumps({"weight_map": {"first": shard}}))
        assert_refused(index, "outside the folder")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[]", "needs a 'weight_map'"),
        ('{"weight_map": {"first": 1}}', "needs a 'weight_map'"),
        ('{"weight_map": {"first": "a\\u0000b"}}', "is missing"),
        (json.dumps({"weight_map": {"third": SHARDS["first"]}}), "lists 'third' in model-00001"),
    ],
)
def test_a_damaged_index(index, text, cause):
    index.write_text(text)
    assert_refused(index, cause)


def test_an_incomplete_download(index):
    shard = index.parent / SHARDS["second"]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(index.parent, "cut short", culprit=shard)
    shard.unlink()
    assert_refused(index, "00002.safetensors' is missing")
    index.unlink()
    assert_refused(index.parent, "only 1 of 2 shards")
    (index.parent / SHARDS["first"]).unlink()
    assert_refused(index.parent, "holds no .safetensors")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_in_any_layout_can_be_saved_over(tmp_path, save):
    path = tmp_path / "weights.npz"
    arrays = {name: array for name, array in EVERY_KIND.items() if name != "bfloat16"}
    save(path, **arrays, fortran=np.asfortranarray(MATRIX), swapped=MATRIX.astype(">f4"))
    tensors = load_weights(path)
    save(path, only=tensors["fortran"])
    assert_same(tensors, {**arrays, "fortran": MATRIX, "swapped": MATRIX})
    assert_same(load_weights(path), {"only": MATRIX})


def test_npz_that_holds_something_else(tmp_path):
    path = tmp_path / "weights.npz"
    np.savez(path, pickled=np.array([{}], object))
    assert_refused(path, "'pickled.npy': Object arrays")
    np.savez(path, words=np.array(["a"]))
    assert_refused(path, "'words.npy': unsupported dtype")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    assert_refused(path, "PyTorch checkpoint")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_in_an_npz_never_gives_wrong_values(tmp_path, save):
    path = tmp_path / "weights.npz"
    save(path, row=MATRIX[0])
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position])
        assert_refused(path, "cannot read|not a safetensors")
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            tensors = load_weights(path)
        except FormatError:
            continue
        assert_same(tensors, {"row": MATRIX[0]})


@pytest.mark.parametrize("name", ["w.gguf", "w.GGUF", "w.npz", "w.bgx", "w.onnx", "w.pt", "w.safetensors.index.json"])
def test_a_name_that_says_another_format_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"the name says .* end it in \.safetensors"):
        save_weights(tmp_path / name, {"matrix": MATRIX})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["weights", "step.100", "last.ckpt"])
def test_a_name_that_says_no_format_is_taken(name, tmp_path):
    save_weights(tmp_path / name, {"matrix": MATRIX})
    assert_same(load_weights(tmp_path / name), {"matrix": MATRIX})
