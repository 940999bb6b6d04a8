"""Runs PyTorch's own OpInfo entries through the back end, in `float32`, and counts how they fare.

python tests/peers/pytorch/op_infos.py [--samples N] [--part I/N] [--gradients] [NAME ...]
"""

import argparse
import collections
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import brograph as bg

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def is_random(entry):
    """PyTorch's entries for those set the seed themselves."""
    return hasattr(entry.op, "__code__") and "wrapper_set_seed" in entry.op.__code__.co_names


ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if torch.float32 in entry.supported_dtypes("cpu")
    and not entry.name.startswith("jiterator")
    and entry.name not in UNINITIALISED
    and not is_random(entry)
}


def copied(sample):
    """With the same strides, and the same memory around each tensor, which some ops read."""

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().clone()
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
        view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.detach().requires_grad_(tensor.requires_grad)

    sample = sample.transform(lambda each: copy(each) if isinstance(each, torch.Tensor) else each)
    return (sample.input, *sample.args), sample.kwargs


def run(entry, sample, backend=None):
    """The results, the arguments as they are afterwards, and any gradients."""

    def function(*arguments, **options):
        return entry.op(*arguments, **options)

    arguments, options = copied(sample)
    if backend:
        torch.compiler.reset()
        function = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    results = function(*arguments, **options)
    ends, starts = (
        [each for each in pytree.tree_leaves(tree) if is_differentiable(each)] for tree in (results, arguments)
    )
    draw = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(each.shape, dtype=each.dtype, generator=draw) for each in ends]
    gradients = torch.autograd.grad(ends, starts, cotangents, materialize_grads=True) if ends and starts else ()
    leaves = pytree.tree_leaves((results, arguments, gradients))
    return [each for each in leaves if isinstance(each, torch.Tensor | int | float)]


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def compare(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


def agrees(entry, sample, backend, expected):
    """None if it does, and otherwise the reason."""
    try:
        compare(run(entry, sample, backend), expected)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def verdict(entry, count, gradients=False):
    """One of "native", "in PyTorch", "differs" and "left out", and why."""
    torch.manual_seed(0)
    if gradients and not (entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")):
        return "left out", "it has no gradient"
    samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=gradients))
    found = "left out", "it has no samples"
    for sample in random.Random(entry.full_name).sample(samples, min(count, len(samples))):
        try:
            expected, before = run(entry, sample), bg.stats().eager_ops
        except RuntimeError:
            return "left out", "it fails in eager PyTorch"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            problem = agrees(entry, sample, "brograph", expected)
        if problem:
            if agrees(entry, sample, "aot_eager", expected):
                return "left out", "it fails under aot_eager"
            return "differs", f"{problem} for {sample.summary()}"
        if bg.stats().eager_ops != before:
            found = "in PyTorch", next((str(each.message) for each in caught if "brograph" in str(each.message)), "")
        elif found[0] == "left out":
            found = "native", ""
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES))
    parser.add_argument("--samples", type=int, default=3, help="of each entry, drawn with a fixed seed")
    parser.add_argument("--part", default="0/1", help="every Nth entry, from the Ith")
    parser.add_argument("--gradients", action="store_true", help="compare those too")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    counts = collections.Counter()
    for name in options.names[first::step]:
        kind, reason = verdict(ENTRIES[name], options.samples, options.gradients)
        counts[kind] += 1
        print(f"{kind}: {name}: {' '.join(reason.split())[:500]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
