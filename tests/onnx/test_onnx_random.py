"""Random ops in programs that are compiled, saved and shared."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import one_node, parse, random
from systems import needs_fork

import brograph as bg
from brograph.onnx import load

SCAN = "Scan (x) <num_scan_inputs = 1, body = b (float[2] r) => (float[2] s) { s = RandomNormalLike SEED (r) }>"
BODIES = [
    "y = RandomNormalLike SEED (x)",
    f"""total = ReduceSum <keepdims = 0> (x)
    flag = Equal(total, total)
    y = If (flag) <
        then_branch = t () => (float[n, 2] a) {{ a = {SCAN} }},
        else_branch = e () => (float[n, 2] b) {{ b = RandomUniformLike SEED (x) }}
    >""",
]
X = random(3, 2)


def compiled(body):
    return load(parse(f"g (float[n, 2] x) => (float[n, 2] y) {{ {body} }}")).compile()


@pytest.mark.parametrize("seed", ["", "<seed = 1.0>"])
@pytest.mark.parametrize("body", BODIES, ids=["plain", "nested"])
def test_a_saved_program_repeats_itself_only_with_a_seed(body, seed, tmp_path):
    compiled(body.replace("SEED", seed)).save(tmp_path / "model.bgx")
    program, eager_ops = bg.load(tmp_path / "model.bgx"), bg.stats().eager_ops
    others = [bg.load(tmp_path / "model.bgx"), program.clone(), pickle.loads(pickle.dumps(program))]
    draws = [program(random(rows, 2))[0].numpy() for rows in (3, 3, 4)]
    assert np.unique(np.concatenate(draws)).size == 20 and bg.stats().eager_ops == eager_ops
    program.reset()
    for each in (program, *others):
        assert np.array_equal(each(X)[0].numpy(), draws[0]) == bool(seed)


@pytest.mark.parametrize("seed", ["", "<seed = 1.0>"])
def test_each_thread_has_noise_of_its_own(seed):
    program = compiled(BODIES[0].replace("SEED", seed))
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: program(X)[0].numpy().tobytes(), range(200)))) == 200


def test_calls_with_no_seed_do_not_take_turns():
    both_inside = threading.Barrier(2, timeout=60)
    meet = bg.custom_op(lambda key: (both_inside.wait(), key)[1], lambda key: key)
    program = bg.compile(lambda: meet(bg.random.fresh_key()))
    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(lambda _: program().item(), range(2)))) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
@needs_fork
def test_a_forked_process_has_noise_of_its_own():
    program, (reader, writer) = compiled("y = RandomNormalLike (x)"), os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, program(X)[0].numpy().tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    assert len(theirs) == X.nbytes and theirs != program(X)[0].numpy().tobytes()


def test_two_nodes_draw_apart():
    (difference,) = compiled("a = RandomNormalLike (x) b = RandomNormalLike (x) y = Sub (a, b)")(X)
    assert difference.numpy().all()


def test_dropout_with_a_seed_starts_as_numpy_does_and_takes_its_mode_at_the_call():
    text = "g (float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout <seed = 7> (x, r, t) }"
    program, x = load(parse(text)).compile(), random(1000)
    y, mask = (each.numpy() for each in program(x, 0.75, True))
    assert np.array_equal(mask, np.random.RandomState(7).random(1000) >= 0.75) and np.array_equal(y, x * mask * 4)
    assert not np.array_equal(program(x, 0.75, True)[1].numpy(), mask)
    assert np.array_equal(program(x, 0.75, False)[0].numpy(), x) and program(x[:0], 0.5, True)[0].shape == (0,)


def test_multinomial_has_its_distribution():
    logits = np.float32([[np.log(0.2), -np.inf, np.log(0.8)], [-np.inf, 500, -np.inf]])
    proto, x = one_node("Multinomial", [logits], sample_size=10_000, seed=0.0)
    classes = load(proto)(x)[0].numpy()
    assert classes.dtype == np.int32 and (classes[1] == 1).all() and 1 not in classes[0]
    assert (classes[0] == 2).mean() == pytest.approx(0.8, abs=0.02)
