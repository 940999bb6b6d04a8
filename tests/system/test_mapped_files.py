"""Weights stay mapped, and yet nothing that is done to their file changes a result or ends the process."""

import gc
import os
import pickle
import shutil

import gguf
import numpy as np
import pytest
from systems import WINDOWS, needs_limits, not_on_windows, resource_limit

import brograph as bg
from brograph.system import mapping

SIDE = 256
OLD = np.random.default_rng(0).integers(-4, 5, (SIDE, SIDE)).astype(np.float32)
X = np.ones((2, SIDE), np.float32)
ROWS = np.array([0, SIDE - 1])

needs_writes = not_on_windows("refuses to write into a mapped file")


def write_safetensors(path, values):
    bg.save_weights(path, {"w": values})


def write_gguf(path, values):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_artifact(path, values):
    w = bg.State(values, name="w")
    bg.compile(lambda x: x @ w.value, X).save(path)


WRITERS = {"safetensors": write_safetensors, "gguf": write_gguf, "bgx": write_artifact}


def weight_in(path):
    return bg.load(path).state["w"].value if path.suffix == ".bgx" else bg.load_weights(path)["w"]


def copy_over(path, other):
    shutil.copyfile(other, path)


def cut(path, other):
    os.truncate(path, 100)


def write_one_byte(path, other):
    with open(path, "r+b") as file:
        file.seek(OLD.nbytes // 2)
        file.write(b"\x55")


def copy_and_restore_the_time(path, other):
    before = path.stat()
    shutil.copyfile(other, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_under_another_name(path, other):
    os.truncate(path.rename(path.with_name("moved")), 0)


WRITES = [copy_over, cut, write_one_byte, copy_and_restore_the_time, cut_under_another_name]
HARMLESS = {
    "replace": lambda path, other: other.replace(path),
    "delete": lambda path, other: path.unlink(),
    "rename": lambda path, other: path.rename(path.with_name("moved")),
    "chmod": lambda path, other: path.chmod(0o400),
    "chmod to the same": lambda path, other: path.chmod(path.stat().st_mode),
    "link": lambda path, other: os.link(path, path.with_name("link")),
    "read": lambda path, other: path.read_bytes(),
}


@pytest.fixture(params=WRITERS)
def files(request, tmp_path):
    """A file of `OLD`, and one of the same size with other values."""
    paths = tmp_path / f"model.{request.param}", tmp_path / f"other.{request.param}"
    WRITERS[request.param](paths[1], OLD + 1)
    WRITERS[request.param](paths[0], OLD)
    return paths


def uses(w, folder):
    """Each way to use a weight, with what it should give. Some have been prepared or run already."""
    gather = bg.compile(lambda rows: w[rows], ROWS)
    jitted, doubled = bg.jit(lambda rows: w[rows]), bg.jit(lambda x: x * 2)
    state = bg.State(OLD * 0)
    assigned = bg.compile(lambda rows: state.value[rows], ROWS)
    state.value = w
    with bg.options(eager=True):
        eager = bg.compile(lambda rows: w[rows], ROWS)
    for call in (gather, jitted, assigned):
        call(ROWS)
    view, pending = w.numpy(), w + 1
    shared = bg.asarray(view, copy=False)

    def saved():
        bg.save_weights(folder / "saved.safetensors", {"w": w})
        return bg.load_weights(folder / "saved.safetensors")["w"]

    def saved_program():
        gather.save(folder / "saved.bgx")
        return bg.load(folder / "saved.bgx")(ROWS)

    return {
        "program": (lambda: gather(ROWS), OLD[ROWS]),
        "clone": (lambda: gather.clone()(ROWS), OLD[ROWS]),
        "jit": (lambda: jitted(ROWS), OLD[ROWS]),
        "argument": (lambda: doubled(w), OLD * 2),
        "state": (lambda: assigned(ROWS), OLD[ROWS]),
        "eager": (lambda: eager(ROWS), OLD[ROWS]),
        "lazy": (lambda: pending, OLD + 1),
        "numpy": (w.numpy, OLD),
        "earlier view": (lambda: view, OLD),
        "tensor of a view": (lambda: shared + 1, OLD + 1),
        "pack": (lambda: bg.compile(lambda x: x @ w.T, X)(X), X @ OLD.T),
        "fold": (lambda: bg.compile(lambda x: x @ (w * 2), X)(X), X @ OLD * 2),
        "quantize": (lambda: bg.dequantize(bg.quantize(w, "q8_0")), bg.dequantize(bg.quantize(OLD, "q8_0")).numpy()),
        "save": (saved, OLD),
        "save a program": (saved_program, OLD[ROWS]),
        "pickle": (lambda: pickle.loads(pickle.dumps(w)), OLD),
        "pickle a program": (lambda: pickle.loads(pickle.dumps(gather))(ROWS), OLD[ROWS]),
    }


def assert_old_or_refused(use, expected, path, name=""):
    try:
        found = np.asarray(use())
    except bg.FormatError as error:
        assert f"{path}: was written into" in str(error), name
    else:
        np.testing.assert_array_equal(found, expected, name)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_prepared", [False, True])
@needs_writes
def test_after_a_write_every_use_gives_the_old_result_or_raises(files, write, is_prepared, tmp_path):
    if is_prepared:
        ways = uses(weight_in(files[0]), tmp_path)
    else:
        w = weight_in(files[0])
        ways = {"numpy": (w.numpy, OLD), "lazy": (lambda: w + 1, OLD + 1), "product": (lambda: X @ w, X @ OLD)}
    write(*files)
    for name, (use, expected) in ways.items():
        assert_old_or_refused(use, expected, files[0], name)


@pytest.mark.skipif(not WINDOWS, reason="only Windows refuses")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(files, write):
    w = weight_in(files[0])
    with pytest.raises(PermissionError):
        write(*files)
    np.testing.assert_array_equal(w.numpy(), OLD)


@pytest.mark.parametrize("suffix", ["safetensors", "bgx"])
def test_saving_over_a_file_in_use_keeps_its_users_and_in_the_end_leaves_nothing(suffix, tmp_path):
    path, loaded = tmp_path / f"model.{suffix}", []
    for version in range(3):
        WRITERS[suffix](path, OLD + version)
        loaded.append(weight_in(path))
    assert [(w.numpy() - OLD).max() for w in loaded] == [0, 1, 2]
    del loaded
    gc.collect()
    WRITERS[suffix](path, OLD)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("change", HARMLESS)
def test_what_leaves_the_contents_alone_changes_nothing(files, change, tmp_path):
    if WINDOWS and change in ("replace", "delete"):
        pytest.skip("Windows neither replaces nor deletes a mapped file")
    ways = uses(weight_in(files[0]), tmp_path)
    HARMLESS[change](*files)
    for name, (use, expected) in ways.items():
        np.testing.assert_array_equal(np.asarray(use()), expected, name)


@pytest.mark.parametrize("write", WRITES)
@needs_writes
def test_a_loaded_program_notices_a_write(write, tmp_path):
    path, other = tmp_path / "model.bgx", tmp_path / "other.bgx"
    write_artifact(other, OLD + 1)
    write_artifact(path, OLD)
    program = bg.load(path)
    np.testing.assert_array_equal(program(X).numpy(), X @ OLD)
    write(path, other)
    for use in (lambda: program(X), lambda: pickle.dumps(program), lambda: program.save(tmp_path / "again.bgx")):
        with pytest.raises(bg.FormatError, match="was written into"):
            use()
    assert not (tmp_path / "again.bgx").exists()


@needs_writes
def test_a_write_straight_after_the_last_is_noticed(tmp_path):
    path = tmp_path / "data"
    for _ in range(20):
        path.write_bytes(bytes(2**21))
        content = mapping.map_file(path)
        with open(path, "r+b") as file:
            file.seek(2**16 + 1)  # Between two samples.
            file.write(b"\1")
        with pytest.raises(bg.FormatError, match="was written into"):
            content.require_unchanged()


@needs_writes
def test_a_write_during_a_call_gives_no_result_and_no_state(tmp_path):
    path = tmp_path / "model.safetensors"
    write_safetensors(path, OLD)
    w, total = weight_in(path), bg.State(OLD[ROWS])

    def write(rows):
        write_one_byte(path, None)
        return rows

    def step(rows):
        total.value = total.value + w[bg.custom_op(write, lambda rows: rows)(rows)]

    with pytest.raises(bg.FormatError, match="was written into"):
        bg.compile(step, ROWS)(ROWS)
    with pytest.raises(RuntimeError, match="has no value"):
        total.value.numpy()


def test_weights_stay_mapped_and_only_they_are_checked(files, monkeypatch):
    w, plain = weight_in(files[0]), bg.asarray(OLD)
    mapped = bg.load(files[0]) if files[0].suffix == ".bgx" else bg.compile(lambda x: w[x[0].astype("int64")], X)
    unmapped = bg.compile(lambda x: x @ plain, X)
    checked = []
    monkeypatch.setattr(mapping.MappedFile, "require_unchanged", lambda file: checked.append(file.path))
    unmapped(X)
    assert checked == []
    mapped(X)
    assert checked == [str(files[0])] * 2


@needs_limits
def test_more_files_load_than_may_be_open(tmp_path):
    for number in range(200):
        np.full(2**14, number, np.int32).tofile(tmp_path / str(number))
    before = len(os.listdir("/dev/fd"))
    with resource_limit("NOFILE", 2 * before + 100):
        contents = [mapping.map_file(tmp_path / str(number)) for number in range(200)]
    assert [np.frombuffer(each, np.int32)[-1] for each in contents] == list(range(200))
    assert 0 < len(mapping.files_of(contents)) < 200
    del contents
    assert len(os.listdir("/dev/fd")) <= before
