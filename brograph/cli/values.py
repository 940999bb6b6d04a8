"""The arrays that a command calls a program with: those in the user's files, or made up."""

import zlib
from collections.abc import Mapping

import numpy as np

from brograph.cli.output import UserError
from brograph.ir import dtypes
from brograph.ir.node import Array, type_text
from brograph.programs.program import Program
from brograph.tensor.arrays import to_array
from brograph.tensor.spec import Spec, is_expression, symbols_in, with_values


def arrays_for(
    program: Program, specs: Mapping[str, Spec], given: Mapping[str, Array], dims: Mapping[str, int], make_up: bool
) -> tuple[Array, ...]:
    """An array for each input, which the program accepts. `specs` may describe an input more narrowly than it does."""
    wanted = [specs.get(str(spec.name), spec) for spec in program.inputs]
    lengths = dict(dims)
    for own, spec in zip(program.inputs, wanted, strict=True):
        for name, length in zip(own.shape, spec.shape, strict=False):
            is_name = isinstance(name, str) and not is_expression(name)
            if is_name and isinstance(length, int) and lengths.setdefault(name, length) != length:
                other = f"--dim {name}" if name in dims else "an earlier input"
                raise UserError(f"--input {spec.name}: has {name} = {length}, but {other} makes it {lengths[name]}")
    arrays = tuple(array_for(spec, given, lengths, make_up) for spec in wanted)
    try:
        symbols = program.parts.signature.symbols(arrays)
        for requirement in program.graph.requirements:
            requirement.check(symbols)
    except (TypeError, ValueError) as error:
        raise UserError(str(error).removeprefix("program: ")) from None
    return arrays


def array_for(spec: Spec, given: Mapping[str, Array], lengths: Mapping[str, int], make_up: bool) -> Array:
    name = str(spec.name)
    if name in given:
        return to_array(given[name])
    if not make_up:
        raise UserError(f"{name} ({type_text(spec.shape, spec.dtype)}) needs values: give --input {name}=FILE.npy")
    spec = with_values(spec, lengths)
    shape = spec.shape
    if unbound := symbols_in([spec]):
        raise UserError(f"the length {unbound[0]} of {name} needs a value, as in --dim {unbound[0]}=128")
    random = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    try:
        # Integers are 0 or 1, which is valid as nearly any index or mask.
        values = random.standard_normal(shape) if spec.dtype in dtypes.FLOATS else random.integers(0, 2, shape)
        if spec.dtype == dtypes.complex64:
            values = random.standard_normal(shape) + 1j * random.standard_normal(shape)
        return to_array(np.asarray(values), spec.dtype)
    except (MemoryError, ValueError):
        raise UserError(f"there is not enough memory for {name}, which is {type_text(shape, spec.dtype)}") from None
