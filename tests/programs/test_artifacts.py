"""Saving, loading and pickling programs."""

import copy
import hashlib
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from artifacts import make

import brograph as bg
from brograph.codegen.target import parse_target
from brograph.compiler import driver
from brograph.formats.bgx import native
from brograph.formats.bgx.container import VERSION, Artifact, Writer
from brograph.formats.bgx.records import Codec
from brograph.ir import lengths
from brograph.ir.lengths import Length
from brograph.system import sources

RANDOM = np.random.default_rng(0)
IDS, OPTIONS = np.array([[1, 9, 0], [4, 4, 2]]), {"bias": np.linspace(-1, 1, 20, dtype=np.float32)}
X, W = RANDOM.standard_normal((5, 128), np.float32), RANDOM.standard_normal((384, 128), np.float32) / 11
KEPT = sorted((Path(__file__).parents[1] / "artifacts").glob("*.bgx"))
IS_X86 = parse_target("host").arch == "x86_64"
FOREIGN = "aarch64" if IS_X86 else "x86-64-v3"
HEADER = struct.Struct("<8sQQQ32s")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "model.bgx"
    make.program().save(path)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bgx"


def assert_is_the_model(program, earlier_calls=0):
    scores, extra = program(IDS, OPTIONS)
    wanted, tokens = make.expected(IDS, OPTIONS["bias"], earlier_calls + 1)
    np.testing.assert_allclose(scores.numpy(), wanted, atol=1e-6)
    assert (extra["tokens"].item(), extra["nothing"]) == (tokens, None)


def bits(tensor):
    return tensor.numpy().tobytes()


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_a_loaded_program_is_the_saved_one(saved):
    original, before = make.program(), bg.stats().kernels_compiled
    loaded = bg.load(saved, compile=False)
    assert (loaded.inputs, loaded.outputs, list(loaded.state)) == (
        original.inputs,
        original.outputs,
        list(original.state),
    )
    assert bits(loaded(IDS, OPTIONS).scores) == bits(original(IDS, OPTIONS).scores)
    assert_is_the_model(loaded, earlier_calls=1)
    assert bg.stats().kernels_compiled == before
    with pytest.raises(IndexError, match="index 10 is out of range"):
        loaded(IDS + 1, OPTIONS)
    with pytest.raises(ValueError, match="seq = 7"):
        loaded(np.zeros((1, 7), np.int64), OPTIONS)


def test_state_is_saved_as_it_is_and_never_written_to_the_file(path):
    program = make.program()
    program(IDS, OPTIONS)
    program.save(path)
    content, loaded = path.read_bytes(), bg.load(path)
    assert_is_the_model(loaded, earlier_calls=1)
    assert_is_the_model(loaded.clone(), earlier_calls=2)
    loaded.reset()
    assert_is_the_model(loaded, earlier_calls=1)
    assert path.read_bytes() == content


def test_a_packed_state_can_be_read_and_assigned(saved):
    program = bg.load(saved)
    np.testing.assert_array_equal(program.state["matrix"].value.numpy(), make.MATRIX)
    program.state["matrix"].value = np.zeros_like(make.MATRIX)
    np.testing.assert_allclose(program(IDS, {"bias": np.zeros(20, np.float32)}).scores.numpy(), 1 / 20, rtol=1e-6)


def test_a_loaded_program_can_be_traced_and_run_eagerly(saved):
    assert_is_the_model(bg.jit(bg.load(saved)))
    with bg.options(eager=True):
        assert_is_the_model(bg.load(saved, compile=False))


def test_trees_and_odd_names_survive(path):
    name = 'a"b</script>\n%0 é'
    specs = [bg.Spec((name,), "bfloat16", name), None, {(1, "k"): bg.Spec((), "bool")}]
    with bg.options(eager=True):
        program = bg.compile(lambda parts: OrderedDict({2.5: [parts[0][1:], ()], None: parts[2][1, "k"]}), specs)
    program.save(path)
    loaded = bg.load(path, compile=False)
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    result = loaded([np.arange(3).astype(bg.bfloat16), None, {(1, "k"): np.True_}])
    assert type(result) is OrderedDict
    assert (result[2.5][0].tolist(), result[2.5][1], result[None].item()) == ([1, 2], (), True)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda x, w: bg.linear(x, w), id="packed"),
        pytest.param(lambda x, w: bg.swiglu(bg.linear(x, w)), id="split by a pass"),
        pytest.param(lambda x, w: bg.linear(x, w * 0.5), id="scaled"),
        pytest.param(lambda x, w: bg.linear(x, bg.concat([w[192:], w[:192]])), id="joined"),
    ],
)
def test_a_weight_is_stored_once_and_is_not_folded_again(path, monkeypatch, model):
    weight = bg.asarray(W)
    program = bg.compile(lambda x: model(x, weight), X)
    program.save(path)
    assert path.stat().st_size < 1.4 * W.nbytes
    with monkeypatch.context() as patch:
        patch.setattr(driver, "_code_for", lambda *_: pytest.fail("compiled at load"))
        patch.setattr("brograph.ir.buffer.Panels.pack", lambda *_: pytest.fail("packed at load"))
        assert bits(bg.load(path, compile=False)(X)) == bits(program(X))
    with bg.options(eager=True):
        np.testing.assert_allclose(bg.load(path)(X).numpy(), model(X, weight).numpy(), atol=1e-4)


def test_a_state_that_is_stored_in_pieces_keeps_every_bit(path):
    odd = W.copy()
    odd[0, :3] = -0.0, np.nan, np.inf
    state = bg.State(odd, name="w")
    bg.compile(lambda x: bg.swiglu(bg.linear(x, state.value)), X).save(path)
    assert Artifact.open(path).manifest.weights[0].in_pieces
    assert bits(bg.load(path).state["w"].value) == odd.tobytes()


def test_a_state_of_zeros_takes_no_room(path):
    cache = bg.State(np.zeros(2**20, np.float32))

    def step():
        cache.value += 1
        return cache.value[5]

    bg.compile(step).save(path)
    assert path.stat().st_size < 2**16
    assert bg.load(path)().item() == 1


@pytest.mark.skipif(not IS_X86 or not parse_target("x86-64-v3").runs_here(), reason="needs AVX2")
def test_the_best_fitting_target_is_used_and_its_weights_are_repacked(path):
    weight = bg.asarray(W)
    bg.compile(lambda x: bg.linear(x, weight), X).save(path, targets=["aarch64", "x86-64-v2", "x86-64-v3"])
    assert path.stat().st_size < 1.5 * W.nbytes
    for option, chosen in [("host", "x86-64-v3"), ("x86-64-v2", "x86-64-v2")]:
        with bg.options(target=option):
            program = bg.load(path, compile=False)
        assert program.parts.target == chosen
        np.testing.assert_allclose(program(X).numpy(), X @ W.T, atol=1e-4)


def test_code_for_another_cpu_is_saved_but_never_run(path):
    with bg.options(target=FOREIGN):
        program = make.program()
    with pytest.raises(ValueError, match="cannot run on this CPU"):
        program(IDS, OPTIONS)
    program.save(path)
    with pytest.raises(bg.FormatError, match=rf"model.bgx: none of its code fits .*{FOREIGN}: it is for"):
        bg.load(path, compile=False)
    with pytest.warns(UserWarning, match="its graph is compiled") as caught:
        assert_is_the_model(bg.load(path))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:.*its graph is compiled")
@pytest.mark.parametrize("kept", KEPT, ids=lambda kept: kept.name)
def test_what_earlier_releases_saved_still_opens(kept, monkeypatch):
    Artifact.open(kept).verify(weights=True)
    assert_is_the_model(bg.load(kept))
    monkeypatch.setattr(native, "abi", lambda: "a later release")
    with pytest.warns(UserWarning, match="its graph is compiled"):
        program = bg.load(kept)
    assert_is_the_model(program)
    assert list(program.state) == ["matrix", "tokens", "state0"]


def test_there_is_a_kept_artifact_of_each_format():
    assert {Artifact.open(kept).version for kept in KEPT} == set(range(1, VERSION + 1))


def test_the_catalogue_of_ops_is_imported_on_first_use():
    script = """
import sys, brograph as bg
assert "brograph.catalogue" not in sys.modules and bg.load and not hasattr(bg, "nothing")
assert {"relu", "jit", "Tensor", "nn"} <= set(dir(bg)) and bg.relu.__module__ == "brograph"
print(len(bg.__all__) > 200)
"""
    assert python(script).communicate(timeout=120)[0] == "True\n"


def test_loading_needs_no_compiler_and_no_cache(tmp_path):
    weight = bg.asarray(W)
    bg.compile(lambda x: bg.swiglu(bg.linear(x, weight)), X).save(tmp_path / "model.bgx")
    script = """
import pickle, sys, numpy as np, brograph as bg
program = pickle.loads(pickle.dumps(bg.load(sys.argv[1], compile=False)))
print(program(np.ones((5, 128), "float32")).shape, {"jinja2", "networkx", "brograph.codegen.llvm"} & set(sys.modules))
"""
    out, _ = python(script, tmp_path / "model.bgx", BROGRAPH_CACHE_DIR=str(tmp_path / "cache")).communicate(timeout=120)
    assert out == "(5, 192) set()\n"
    assert not (tmp_path / "cache").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_four_processes_hold_the_weights_once(path):
    weight = bg.asarray(RANDOM.standard_normal((24 * 1024, 128), np.float32))
    bg.compile(lambda x: bg.linear(x, weight), X).save(path)
    script = """
import sys, numpy as np, brograph as bg
program = bg.load(sys.argv[1], compile=False)
program(np.ones((5, 128), "float32"))
print(flush=True)
sys.stdin.read()
"""
    resident = shares = 0
    processes = [python(script, path) for _ in range(4)]
    for process in processes:
        assert process.stdout.readline() == "\n"
    for process in processes:
        mapping = Path(f"/proc/{process.pid}/smaps").read_text().partition(str(path))[2]
        resident += 1024 * int(mapping.partition("Rss:")[2].split()[0])
        shares += 1024 * int(mapping.partition("Pss:")[2].split()[0])
    for process in processes:
        process.communicate(timeout=120)
    assert resident >= 4 * 4 * weight.size
    assert shares <= path.stat().st_size + 4096


def test_saving_over_a_mapped_file_loses_nothing(saved, path):
    path.write_bytes(saved.read_bytes())
    first = bg.load(path)
    first.save(path)
    second = bg.load(path)
    bg.compile(lambda x: -x, X).save(path)
    assert_is_the_model(first)
    assert_is_the_model(second)
    np.testing.assert_array_equal(bg.load(path)(X).numpy(), -X)


def test_a_refused_save_leaves_the_old_file(path):
    def triple(x):
        return x * 3

    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="custom op triple"):
        bg.compile(bg.custom_op(triple, lambda x: x), X).save(path)
    with pytest.raises(ValueError, match="needs keys that are strings or numbers, not b'k'"):
        bg.compile(lambda x: {b"k": -x}, X).save(path)
    with pytest.raises(ValueError, match="unknown target 'z80'"):
        make.program().save(path, targets=["z80"])
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda program: pickle.loads(pickle.dumps(program))])
@pytest.mark.parametrize("origin", ["compiled", "loaded", "eager"])
def test_a_program_pickles_with_its_present_and_first_state(saved, origin, duplicate, recwarn):
    with bg.options(eager=origin == "eager"):
        program = bg.load(saved) if origin == "loaded" else make.program()
    program(IDS, OPTIONS)
    other = duplicate(duplicate(program))
    assert_is_the_model(other, earlier_calls=1)
    assert_is_the_model(program, earlier_calls=1)
    other.reset()
    assert_is_the_model(other)
    assert not recwarn


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def with_manifest(content, change):
    """The file with another manifest, and a header that vouches for it."""
    magic, version, _, offset, _ = HEADER.unpack_from(content)
    text = change(content[offset:])
    header = HEADER.pack(magic, version, offset + len(text), offset, hashlib.sha256(text).digest())
    return header + content[HEADER.size : offset] + text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content, _: b"", "it is empty"),
        (lambda content, _: b"PK\x03\x04" + content, "not a brograph artifact"),
        (lambda content, _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content, _: content[:5], "cut short"),
        (lambda content, _: content[:40], "cut short"),
        (lambda content, _: content[:-1], "cut short"),
        (lambda content, _: content + b"\n", "too long"),
        (lambda content, _: content[:8] + struct.pack("<Q", 99), "version 99, is newer"),
        (lambda content, _: flipped(content, len(content) - 9), "the manifest is damaged"),
        (lambda content, m: flipped(content, m.graph.offset + 3), "the graph is damaged"),
        (lambda content, m: flipped(content, m.native[0].plan.offset + 30), "the code for .* is damaged"),
        (lambda content, m: flipped(content, m.native[0].objects[-1].offset + 99), "the code for .* is damaged"),
        (lambda content, m: flipped(content, m.native[0].runner.offset + 99), "the code for .* is damaged"),
        (lambda content, m: flipped(content, m.written[0].forms[0].section.offset), "the state 'tokens' is damaged"),
        (lambda content, _: with_manifest(content, lambda text: b"[]"), "it is not a Manifest"),
        (lambda content, _: with_manifest(content, lambda text: text.replace(b"Panels", b"Tiles")), "holds a Tiles"),
    ],
)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(saved, path, damage, cause):
    path.write_bytes(damage(saved.read_bytes(), Artifact.open(saved).manifest))
    with pytest.raises(bg.FormatError, match=f"model.bgx: .*{cause}"):
        bg.load(path)


def test_every_byte_of_the_header_is_checked(saved, path):
    for position in range(HEADER.size):
        path.write_bytes(flipped(saved.read_bytes(), position))
        with pytest.raises(bg.FormatError):
            bg.load(path)


@pytest.mark.parametrize("kept", KEPT, ids=lambda kept: kept.name)
def test_a_flipped_bit_in_any_weight_or_padding_is_refused(kept, path):
    content, artifact = kept.read_bytes(), Artifact.open(kept)
    ends = [(offset, offset + size - 1, offset + size) for _, (offset, size, *_) in artifact._sections(weights=True)]
    for position in {position for each in ends for position in each}:
        path.write_bytes(flipped(content, position))
        with pytest.raises(bg.FormatError, match="is damaged"):
            bg.load(path)


def test_zeros_anywhere_in_a_mapped_file_are_refused(path):
    weight = bg.asarray(RANDOM.standard_normal((1200, 128), np.float32))
    bg.compile(lambda x: bg.linear(x, weight), X).save(path)
    content = path.read_bytes()
    for start in range(0, len(content), 2**16):
        path.write_bytes((content[:start] + bytes(2**16) + content[start + 2**16 :])[: len(content)])
        with pytest.raises(bg.FormatError):
            bg.load(path)


def test_a_damaged_pickle_is_refused(saved):
    content, weight = pickle.dumps(bg.load(saved)), Artifact.open(saved).manifest.weights[0].forms[0].section
    with pytest.raises(bg.FormatError, match="is damaged"):
        pickle.loads(flipped(content, content.index(b"\x89BGX") + weight.offset))


def test_a_field_that_a_later_release_adds_is_ignored(saved, path):
    path.write_bytes(with_manifest(saved.read_bytes(), lambda text: json.dumps(json.loads(text) | {"new": 1}).encode()))
    assert_is_the_model(bg.load(path, compile=False))


def test_equal_sections_are_stored_once_and_all_are_aligned(path):
    with open(path, "wb") as file:
        writer = Writer(file)
        first, second, third = writer.add(b"abc"), writer.add(X), writer.add(X.copy())
    assert second == third
    assert first.offset % 64 == second.offset % 64 == 0


class Loop(NamedTuple):
    count: Length
    body: tuple["Loop | int", ...]


def test_nested_records_are_written_by_their_annotations():
    n = lengths.symbol("a b")
    loop = Loop(lengths.minimum(n // 3, 2 * n - 7), (1, Loop(n % 5, ())))
    assert Codec(Loop).read(Codec(Loop).write(loop)) == loop


def test_the_abi_follows_the_schema_and_the_runner(monkeypatch, tmp_path):
    shutil.copytree(sources.PACKAGE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "PACKAGE", tmp_path)
    seen = {native.abi.__wrapped__()}
    next((tmp_path / "codegen/runner").glob("*pool.ll.j2")).write_text("changed")
    seen.add(native.abi.__wrapped__())
    monkeypatch.setattr(native, "plan_codec", lambda: Codec(Loop))
    assert len(seen | {native.abi.__wrapped__()}) == 3
