"""A `Bound` with weights that lie in mapped files, which are checked before and after each run."""

from collections.abc import Sequence
from typing import Any

from brograph.ir.node import Array
from brograph.runtime.executable import Bound, Outcome, followed
from brograph.system.errors import FormatError
from brograph.system.mapping import MappedFile


class Watched:
    def __init__(self, bound: Bound, files: list[MappedFile], writes_states: bool) -> None:
        self._bound, self._files, self._writes_states = bound, files, writes_states

    def run(self, arrays: Sequence[Array], threads: int) -> list[Array]:
        self._check()
        outputs = self._bound.run(arrays, threads)
        try:
            self._check()
        except FormatError:
            if self._writes_states and (progress := followed.get(id(arrays[-1]))):
                progress.outcome = Outcome.DAMAGED
            raise
        return outputs

    def __getattr__(self, name: str) -> Any:
        """The debugger's ways to run."""
        self._check()
        return getattr(self._bound, name)

    def _check(self) -> None:
        for file in self._files:
            file.require_unchanged()
