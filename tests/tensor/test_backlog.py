"""Results that are not read for a long time keep only so much alive."""

import gc
import tracemalloc

import numpy as np
import pytest

import brograph as bg
from brograph.ir.graph import in_order
from brograph.tensor.lazy import BUDGET_BYTES, pace

STEPS = 100
WEIGHT = np.full((1024, 4), 2**-10, np.float32)


def batches():
    """200 MB in all. The mean of each is its number."""
    return (np.full((512, 1024), step, np.float32) for step in range(STEPS))


def running_mean():
    total = 0
    for batch in batches():
        total = total + bg.mean(batch)
    return total


def running_sum():
    total = bg.zeros((512, 1024))
    for batch in batches():
        total = total + batch
    return total[3, 5]


def two_totals():
    total, peak = 0, 0
    for batch in map(bg.asarray, batches()):
        scaled = batch * 2
        total, peak = total + scaled.mean(), bg.maximum(peak, scaled.max())
    return total / 2 + (peak - 2 * (STEPS - 1))


def in_a_state():
    total = bg.State(0.0)
    for batch in batches():
        total.value += bg.mean(batch)
    return total.value


def listed():
    weight = bg.asarray(WEIGHT)
    return bg.stack([bg.relu(batch @ weight)[0, 0] for batch in batches()]).sum()


def from_compiled_calls():
    double = bg.jit(lambda x: x * 2)
    return sum(double(batch).mean() for batch in batches()) / 2


def losses_under_a_tape():
    step = bg.value_and_grad(lambda scale, batch: bg.mean(batch * scale))
    losses, gradient = [], 0
    for batch in batches():
        loss, part = step(1.0, batch)
        losses.append(loss)
        gradient = gradient + part
    return (bg.stack(losses).sum() + gradient) / 2


@pytest.fixture(autouse=True)
def fresh_pace():
    gc.collect()
    pace.restart(0)


@pytest.mark.parametrize(
    "loop", [running_mean, running_sum, two_totals, in_a_state, listed, from_compiled_calls, losses_under_a_tape]
)
def test_a_loop_that_is_read_at_the_end_keeps_few_batches(loop):
    tracemalloc.start()
    try:
        result = loop()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.item() == sum(range(STEPS))
    assert peak < 2.5 * BUDGET_BYTES


def test_a_long_chain_keeps_few_nodes():
    x = bg.asarray([0.0, 1.0])
    with bg.options(eager=True):
        for _ in range(100_000):
            x = x + 1
        assert len(in_order([x._node])) < 70_000
        assert x.tolist() == [100_000, 100_001]


@pytest.mark.parametrize("prepare", [lambda w: w, lambda w: w.T, lambda w: w.astype("float16"), lambda w: w * 2])
def test_a_forward_pass_over_large_weights_stays_whole(prepare):
    before = bg.stats().kernel_launches
    x, weights = bg.ones((1, 1024)), []
    for _ in range(24):
        weights.append(prepare(bg.asarray(np.zeros((1024, 1024), np.float32))))
        x = x @ weights[-1] + 1
    assert bg.stats().kernel_launches == before


def test_nothing_is_computed_while_tracing_or_differentiating():
    launches = []

    def function(scale):
        before = bg.stats().kernel_launches
        result = running_mean() * scale
        launches.append(bg.stats().kernel_launches - before)
        return result

    assert bg.grad(function)(1.0).item() == bg.jit(function)(np.ones((), np.float32)).item() == sum(range(STEPS))
    assert launches == [0, 0]


def test_a_bad_index_is_raised_where_it_is_read_and_spoils_nothing_else():
    means = [bg.asarray(batch)[bg.asarray([512 if step == 3 else 0])].mean() for step, batch in enumerate(batches())]
    with pytest.raises(IndexError, match="index 512 is out of range"):
        means[3].item()
    assert not means[4]._node.operands
    assert [mean.item() for mean in means[4:]] == list(range(4, STEPS))
