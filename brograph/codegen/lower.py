"""From a group to a kernel: which template it takes, and which of its sizes become constants."""

from collections.abc import Callable
from typing import TypeAlias

from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Launch, Pointer, Word
from brograph.ir.schedule.groups import Group
from brograph.system.recent import Recent

Lowering: TypeAlias = Callable[[Group, Target], Launch]
# For each spec, the sizes that have had one value in every launch so far.
SteadySizes: TypeAlias = Recent[dict[str, int]]

_registered: dict[str, Lowering] = {}


def lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    """Makes a function in any file under `kernels/` the lowering of these kinds of group."""

    def register(lowering: Lowering) -> Lowering:
        _registered.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def lower(group: Group, target: Target) -> Launch:
    return _registered[group.kind](group, target)


def kernel_for(launch: Launch, steady: SteadySizes | None) -> Kernel:
    """A static size is a constant, unless `steady` has seen it change. This launch is added to that."""
    constants = {name: value for name in launch.sizes if isinstance(value := launch.arguments[name], int)}
    if steady is not None:
        if (earlier := steady.use(launch.spec)) is not None:
            constants = {name: value for name, value in constants.items() if earlier.get(name) == value}
        steady.put(launch.spec, constants)
    words = (Word(name, isinstance(value, Pointer), constants.get(name)) for name, value in launch.arguments.items())
    return Kernel(launch.spec, tuple(words))
