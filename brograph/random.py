"""Random numbers that depend on their arguments alone. Only `fresh_key` draws from the system.

`key` and `counter` are ints or 0-d `int32` or `int64` tensors, taken modulo `2**64`. Element `i`, in row-major order,
comes from block `counter + i` of the key's stream. For fresh numbers, change the key or add the size to the counter.
"""

from brograph.ops.array.random import bernoulli, fresh_key, normal, permutation, randint, truncated_normal, uniform
from brograph.system.names import publish as _publish

__all__ = ["bernoulli", "fresh_key", "normal", "permutation", "randint", "truncated_normal", "uniform"]
_publish(__name__, map(globals().get, __all__))
