"""A large artifact is verified on two threads, with the same outcome as on one."""

import threading

import numpy as np
import pytest

import brograph as bg
from brograph.formats.bgx import container


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_LARGE_BYTES", 0)
    weights = [bg.asarray(np.full(2**18, number, np.float32)) for number in range(1, 7)]
    bg.compile(lambda x: [x + each for each in weights], bg.Spec((), "float32")).save(tmp_path / "large.bgx")
    return tmp_path / "large.bgx"


@pytest.mark.parametrize(("threads", "is_refused"), [(1, False), (2, False), (2, True)])
def test_damage_to_any_weight_is_found(path, monkeypatch, threads, is_refused):
    started, start = [], threading.Thread.start

    def noting_start(thread):
        started.append(thread)
        if is_refused:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", noting_start)
    content, manifest = path.read_bytes(), container.Artifact.open(path).manifest
    assert len(manifest.weights) == 6
    with bg.options(threads=threads):
        container.Artifact.open(path).verify()
        assert len(started) == threads - 1
        for number, weight in enumerate(manifest.weights):
            damaged = bytearray(content)
            damaged[weight.forms[0].section.offset + 5] ^= 1
            (copy := path.with_stem(f"damaged{number}")).write_bytes(damaged)
            with pytest.raises(bg.FormatError, match=f"weight {number} .* is damaged"):
                container.Artifact.open(copy).verify()
    assert not any(thread.is_alive() for thread in started)
