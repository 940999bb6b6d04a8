"""Times the checks with which a jitted call makes sure that its trace still holds, for models of 200 parameters."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import brograph as bg
from examples.gpt import GPT, training_step


def microseconds(function: Any, *arguments: np.ndarray) -> float:
    with bg.options(eager=True):
        function(*arguments)
    [[variant]] = function._traces._kept.values()
    hold: Callable[[None], bool] = variant.guards.hold
    assert hold(None)
    return float(np.median(timeit.repeat(lambda: hold(None), number=200, repeat=25))) / 200 * 1e6


def main() -> None:
    x, ids = np.zeros((1, 8), np.float32), np.zeros((1, 4), np.int64)
    stack = bg.nn.Sequential(*(bg.nn.Linear(8, 8) for _ in range(100)))
    gpt = GPT(words=8, context=4, layers=17, width=8, heads=2, dropout=0.1)
    optimiser = bg.optim.AdamW(stack.parameters())
    step = bg.jit(lambda x: optimiser.step(bg.nn.value_and_grad(stack, lambda: stack(x).sum())()[1]))
    for name, model, forward, update in (
        ("100 linear layers", stack, (bg.jit(stack), x), (step, x)),
        ("a GPT", gpt, (bg.jit(gpt), ids), (training_step(gpt, bg.optim.AdamW(gpt.parameters())), ids, ids)),
    ):
        times = f"{microseconds(*forward):.1f} us to run, {microseconds(*update):.1f} us to train"
        print(f"{name}, {len(model.parameters())} parameters: {times}")


if __name__ == "__main__":
    main()
