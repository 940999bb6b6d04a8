"""The harness's handle on a side's process, which runs only while it is being asked something."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from typing import Any, Self, TypeVar

from benchmarks import worker
from benchmarks.row import Run, Setup

Reply = TypeVar("Reply")


class SideError(Exception):
    """A side raised or died."""


class SideProcess:
    def __init__(self, name: str, setup: Setup, threads: int, *, empty_caches: bool = False) -> None:
        self.name = name
        self._ready = False
        self._scratch = tempfile.TemporaryDirectory(prefix="brograph-benchmark-", ignore_cleanup_errors=True)
        environment = {
            "BROGRAPH_THREADS": str(threads),
            "OMP_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": "1",  # No side multiplies with NumPy, whose pool would only take up room.
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if empty_caches:
            # Inductor keeps precompiled headers under TMPDIR, wherever its cache is.
            for variable in ("BROGRAPH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
                environment[variable] = tempfile.mkdtemp(dir=self._scratch.name)
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(far_end, pickle.dumps(setup), threads, environment))
        self._process.start()
        far_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self._connection.close()
        self._scratch.cleanup()

    def ask(self, request: Callable[[Run], Reply]) -> Reply:
        """Runs a function of `worker` on the side, then stops the process, because idle thread pools spin."""
        if not self._ready:
            self._receive()
            self._ready = True
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # Receiving reports a dead process.
            self._connection.send(request)
        reply = self._receive()
        self._signal(signal.SIGSTOP)
        return reply

    def _receive(self) -> Any:
        try:
            succeeded, reply = self._connection.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            raise SideError(f"{self.name} ended with status {self._process.exitcode}") from None
        if not succeeded:
            raise SideError(f"{self.name} failed:\n{reply}")
        return reply

    def _signal(self, number: signal.Signals) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
