"""Independent kernels as one launch, so that threads share all their tasks at once."""

import itertools
from dataclasses import dataclass

from brograph.codegen.render import render
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Unit


@dataclass(frozen=True)
class Joined(Unit):
    """Its words: how many of the kernels' tasks are one of its own, how many each kernel has, and each one's words."""

    kernels: tuple[Kernel, ...]
    # How many checks each kernel has. The launch numbers them through.
    check_counts: tuple[int, ...]
    # With equal numbers of tasks the kernels take turns, so that a thread's share of each has the same rows.
    take_turns: bool

    def callees(self) -> tuple[Unit, ...]:
        return self.kernels

    def source(self, target: Target) -> str:
        counts = 1 + len(self.kernels)
        first_words = itertools.accumulate((len(kernel.words) for kernel in self.kernels), initial=counts)
        earlier_checks = itertools.accumulate(self.check_counts, initial=0)
        return render("joined", spec=self, parts=list(zip(self.kernels, first_words, earlier_checks, strict=False)))
