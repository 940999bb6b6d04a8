"""From a group to a kernel: which template it takes, and which of its sizes become constants."""

from collections.abc import Callable

from brograph.codegen.kernels.attention import attention
from brograph.codegen.kernels.convolution import depthwise, transforms
from brograph.codegen.kernels.fourier import fourier
from brograph.codegen.kernels.loops import lowering, running, top
from brograph.codegen.kernels.products import matmul, quantized
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Launch, Pointer, Word
from brograph.ir.schedule.groups import Group
from brograph.system.recent import Recent

_LOWERINGS: dict[str, Callable[[Group, Target], Launch]] = {
    "map": lowering.lower,
    "rows": lowering.lower,
    "update": lowering.lower,
    "matmul": matmul.lower,
    "decoded_rows": quantized.lower_rows,
    "attention": attention.lower,
    "attention_gradient": attention.lower_gradient,
    "top_positions": top.lower,
    "running_sum": running.lower,
    "running_product": running.lower,
    "recurrence": running.lower,
    "depthwise": depthwise.lower,
    "fourier": fourier.lower,
    "to_tiles": transforms.lower,
    "from_tiles": transforms.lower,
}

# For each spec, the sizes that have had one value in every launch so far.
_steady: Recent[dict[str, int]] = Recent(4096)


def lower(group: Group, target: Target) -> Launch:
    return _LOWERINGS[group.kind](group, target)


def kernel_for(launch: Launch, specialise: bool) -> Kernel:
    """With `specialise`, every static size is a constant. Otherwise a size is one until it has been seen to change."""
    constants = {name: value for name in launch.sizes if isinstance(value := launch.arguments[name], int)}
    if not specialise:
        if (earlier := _steady.get(launch.spec)) is not None:
            constants = {name: value for name, value in constants.items() if earlier.get(name) == value}
        _steady.put(launch.spec, constants)
    words = (Word(name, isinstance(value, Pointer), constants.get(name)) for name, value in launch.arguments.items())
    return Kernel(launch.spec, tuple(words))
