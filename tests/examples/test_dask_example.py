"""The Dask example as a user runs it, with a tiny BERT, on clusters at 127.0.0.1."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from safetensors.numpy import save_file
from systems import die
from test_embed_example import CONFIG, VOCABULARY, example, weights  # noqa: F401
from tokenizers import Tokenizer, models, pre_tokenizers

import brograph as bg
from brograph.compiler.options import THREADS

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "examples/dask_embed.py"
BATCHES = 40


class Watch(WorkerPlugin):
    """Logs each load and call, and kills the worker that is about to run the middle batch."""

    def __init__(self, log):
        self.log = log

    def note(self, event):
        with open(self.log, "a") as file:
            file.write(f"{os.getpid()} {event}\n")

    def setup(self, worker):
        load = bg.load

        def watched_load(path):
            self.note("load")
            program = load(path, compile=False)

            def call(**inputs):
                self.note(f"threads={THREADS.get()}")
                if self.log.read_text().count("threads") >= BATCHES // 2:
                    self.die_if_first()
                return program(**inputs)

            return call

        bg.load = watched_load

    def die_if_first(self):
        try:
            self.log.with_suffix(".killed").touch(exist_ok=False)
        except FileExistsError:
            return
        die()


@pytest.fixture(scope="module")
def folder(weights, tmp_path_factory):  # noqa: F811
    """A model and a corpus, whose last batch is short."""
    folder, rng = tmp_path_factory.mktemp("dask"), np.random.default_rng(0)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors")
    words = [f"w{number}" for number in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = (" ".join(rng.choice(words, rng.integers(1, 16))) for _ in range(BATCHES * 32 - 5))
    (folder / "corpus.txt").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def expected(example, folder):  # noqa: F811
    return example.Encoder(folder)(example.read_documents(folder / "corpus.txt")).numpy()


def run(folder, output, *options):
    command = [sys.executable, SCRIPT, folder / "corpus.txt", "-o", output, "--model", folder, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_a_killed_worker_loses_nothing(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("BROGRAPH_THREADS", "8")
    log, output = tmp_path / "events", tmp_path / "vectors.npy"
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(Watch(log))
        done = run(folder, output, "--scheduler", cluster.scheduler_address)
        assert done.returncode == 0, done.stderr
        assert not any(name.startswith("brograph") for name in cluster.scheduler.worker_plugins)
    np.testing.assert_array_equal(np.load(output), expected, strict=True)
    assert log.with_suffix(".killed").exists()
    events = [line.split() for line in log.read_text().splitlines()]
    assert {event for _, event in events} == {"load", "threads=1"}
    assert set(Counter(process for process, event in events if event == "load").values()) == {1}


def test_the_default_is_a_local_cluster(folder, expected, tmp_path):
    done = run(folder, tmp_path / "vectors", "--workers", "1")
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "vectors"), expected, strict=True)


def test_the_corpus_is_not_overwritten(folder):
    done = run(folder, folder / "corpus.txt")
    assert done.returncode == 2 and "--output must be a file, not the corpus" in done.stderr
