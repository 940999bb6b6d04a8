"""ATen's ops in brograph's public ones, a file for each family. `../registry.py` says what a converter is given."""

from brograph.torch.converters import (  # noqa: F401
    attention,
    bags,
    control,
    convolution,
    creation,
    elementwise,
    fourier,
    indexing,
    losses,
    norms,
    pooling,
    products,
    recurrent,
    reductions,
    sorting,
    views,
)
