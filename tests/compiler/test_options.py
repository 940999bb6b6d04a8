import collections
import threading
from pathlib import Path

import pytest

import brograph as bg
from brograph.compiler.options import (
    CACHE_DIR,
    EAGER,
    INT8_ACTIVATIONS,
    MATMUL_PRECISION,
    QUANTIZE,
    TARGET,
    THREADS,
    code_options,
)
from brograph.system.cpus import available_cores

OPTIONS = THREADS, EAGER, TARGET, CACHE_DIR, INT8_ACTIVATIONS, MATMUL_PRECISION, QUANTIZE
Options = collections.namedtuple("Options", [option.name for option in OPTIONS])


def current():
    found = Options(**bg.get_options())
    assert code_options() == (found.eager, found.target, found.int8_activations, found.matmul_precision, found.quantize)
    return found


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in current()._fields:
        monkeypatch.delenv(f"BROGRAPH_{name.upper()}", raising=False)


def test_defaults():
    found = current()
    assert (found.threads, found.eager, found.target, found.int8_activations) == (
        available_cores(),
        False,
        "host",
        False,
    )
    assert (found.matmul_precision, found.quantize) == ("highest", "")
    assert found.cache_dir.name == "brograph"


def test_blocks_nest_and_restore():
    before = current()
    with bg.options(threads=3, eager=True):
        with pytest.raises(KeyError), bg.options(eager=False, target="x86-64-v3"):
            assert current()[:3] == (3, False, "x86-64-v3")
            raise KeyError
        assert current()[:3] == (3, True, "host")
    assert current() == before


def test_a_block_does_not_reach_other_threads():
    seen = []
    ready = threading.Event()
    thread = threading.Thread(target=lambda: ready.wait(30) and seen.append(current().eager))
    thread.start()
    with bg.options(eager=True):
        ready.set()
        thread.join()
    assert seen == [False]


def test_variables_are_read_when_needed_and_blocks_win(monkeypatch, tmp_path):
    variables = {"THREADS": "7", "EAGER": "True", "TARGET": "aarch64", "CACHE_DIR": tmp_path, "INT8_ACTIVATIONS": "1"}
    variables |= {"MATMUL_PRECISION": "high", "QUANTIZE": "q4_k"}
    for name, value in variables.items():
        monkeypatch.setenv(f"BROGRAPH_{name}", str(value))
    assert current() == (7, True, "aarch64", tmp_path, True, "high", "q4_k")
    with bg.options(eager=False, cache_dir="relative"):
        assert (current().eager, current().cache_dir) == (False, Path.cwd() / "relative")
    monkeypatch.setenv("BROGRAPH_EAGER", "0")
    monkeypatch.setenv("BROGRAPH_THREADS", "")
    assert current()[:2] == (available_cores(), False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threads", 0),
        ("threads", 1.5),
        ("threads", "many"),
        ("threads", True),
        ("eager", "perhaps"),
        ("target", "z80"),
        ("target", "x86-64-v3+warp"),
    ],
)
def test_a_bad_value_is_refused_by_name(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"options: {name}: "):
        bg.options(**{name: value})
    monkeypatch.setenv(f"BROGRAPH_{name.upper()}", str(value))
    with pytest.raises(ValueError, match=f"BROGRAPH_{name.upper()}: "):
        current()


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match=r"'thread'.*threads, eager"):
        bg.options(thread=1)


def test_stats_is_a_snapshot():
    before = bg.stats()
    with bg.options(eager=True):
        bg.jit(lambda x: -x)(bg.asarray([1.0]))
    after = bg.stats()
    assert (after.traces - before.traces, after.eager_ops - before.eager_ops) == (1, 1)
    assert (after.kernels_compiled, after.kernel_launches) == (before.kernels_compiled, before.kernel_launches)
