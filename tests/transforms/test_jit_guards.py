"""A jitted call gives what the function would give now, and traces again only if what it read has changed.

Each case returns a function of `x` and a function that changes what that reads.
"""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import logging
import operator
import os
import pickle
import random
import subprocess
import sys
import types
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor

import einops.array_api
import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.transforms import jit

X = np.float32([6, 12])
SCALE = 1.0
CASES = []


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


def case(make):
    CASES.append(make)


def traces_of(call):
    before = bg.stats().traces
    call()
    return bg.stats().traces - before


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def reading(name, read, make=lambda: Box(t=1.0), change=lambda held: setattr(held, "t", 3.0)):
    def made():
        held = make()
        return lambda x: x / read(held), lambda: change(held)

    made.__name__ = name
    case(made)


def identity(value):
    return value


def match_box(box):
    match box:
        case Box(t=t):
            return t


class Slotted:
    __slots__ = ("t",)

    def __init__(self):
        self.t = 1.0


class Derived(Box):
    @property
    def doubled(self):
        return self.t * 2

    def __getattr__(self, name):
        if name != "alias":
            raise AttributeError(name)
        return self.t

    def __getitem__(self, key):
        return self.t


class Renaming:
    def __init__(self):
        self.t = 1.0

    def __getattribute__(self, name):
        return super().__getattribute__({"alias": "t"}.get(name, name))


@dataclasses.dataclass
class Config:
    t: float = 1.0


reading("attribute", lambda box: box.t)
reading("attribute_of_a_result", lambda box: identity(box).t)
reading("attribute_of_a_choice", lambda box: (box if len(X) else None).t)
reading("getattr", lambda box: getattr(box, "".join(["t"])))
reading("getattr_of_a_result", lambda box: getattr(identity(box), "".join(["t"])))
reading("getattr_with_stars", lambda box: getattr(*(box, "t")))
reading("mapped_getattr", lambda box: next(map(getattr, [box], ["t"])))
reading("new_attribute", lambda box: getattr(box, "t", 1.0), Box)
reading("hasattr", lambda box: 1 + hasattr(box, "t"), Box)
reading("deleted_attribute", lambda box: getattr(box, "t", 3.0), change=lambda box: delattr(box, "t"))
reading("written_through_vars", lambda box: box.t, change=lambda box: vars(box).update(t=3.0))
reading("vars", lambda box: sum(vars(box).values()))
reading("dunder_dict", lambda box: box.__dict__["t"])
reading("attrgetter", lambda box: operator.attrgetter("t")(box))
reading("formatted_name", lambda box: getattr(box, f"{'t'}{''}"))
reading("joined_lists", lambda box: ([box] + [None] * len(X)).pop(0).t)
reading("match", match_box)
reading("copy", lambda box: copy.copy(box).t)
reading("deepcopy", lambda box: copy.deepcopy(box).t)
reading("asdict", lambda box: dataclasses.asdict(box)["t"], Config)
reading("replace", lambda box: dataclasses.replace(box).t, Config)
reading("namespace", lambda box: box.t, lambda: types.SimpleNamespace(t=1.0))
reading("slot", lambda box: box.t, Slotted)
reading("property", lambda box: box.doubled, lambda: Derived(t=1.0))
reading("dunder_getattr", lambda box: box.alias, lambda: Derived(t=1.0))
reading("dunder_getitem", lambda box: box[0], lambda: Derived(t=1.0))
reading("dunder_getattribute", lambda box: box.alias, Renaming)
reading("class_attribute", lambda cls: cls().t, lambda: type("Made", (), {"t": 1.0}))
reading("inherited_attribute", lambda cls: cls.t, lambda: type("Made", (type("Base", (), {"t": 1.0}),), {}))
reading("shadowed_class_attribute", lambda box: box.t, lambda: type("Made", (), {"t": 1.0})())
reading("module", lambda module: getattr(module, "t", 1), lambda: types.ModuleType("made"))
reading("function_attribute", lambda function: getattr(function, "t", 1), lambda: lambda: None)
reading("integer_for_float", lambda box: 1 + isinstance(box.t, int), change=lambda box: setattr(box, "t", 1))
reading("negative_zero", lambda box: box.t, lambda: Box(t=0.0), lambda box: setattr(box, "t", -0.0))
reading("tensor", lambda box: box.t, lambda: Box(t=bg.ones(2)), lambda box: setattr(box, "t", bg.ones(2) * 3))
reading("state", lambda box: box.t.value, lambda: Box(t=bg.State(1.0)), lambda box: setattr(box, "t", bg.State(3.0)))


def set_first(held):
    held[0] = 3


for kind, make in {
    "list": lambda: [1.0],
    "deque": lambda: collections.deque([1.0]),
    "bytearray": lambda: bytearray([1]),
    "array": lambda: array("f", [1]),
    "ndarray": lambda: np.ones(1, np.float32),
    "strided": lambda: np.ones(4, np.float32)[::2],
    "objects": lambda: np.array([1.0], object),
    "user_list": lambda: collections.UserList([1.0]),
}.items():
    reading(f"{kind}_item", lambda held: held[0], make, set_first)
    reading(f"{kind}_sum", lambda held: sum(held), make, set_first)
    reading(f"{kind}_loop", lambda held: next(each for each in held), make, set_first)
for kind, make in {
    "dict": lambda: {0: 1.0},
    "ordered": lambda: collections.OrderedDict({0: 1.0}),
    "default": lambda: collections.defaultdict(float, {0: 1.0}),
    "chain_map": lambda: collections.ChainMap({}, {0: 1.0}),
}.items():
    reading(f"{kind}_item", lambda held: held[0], make, set_first)
    reading(f"{kind}_get", lambda held: held.get(0), make, set_first)
    reading(f"{kind}_values", lambda held: sum(held.values()), make, set_first)
    reading(f"{kind}_unpacked", lambda held: {**held}[0], make, set_first)
reading("new_key", lambda held: held.get(0, 1), dict, set_first)
reading("contains", lambda held: 1 + (0 in held), dict, set_first)
reading("truth", lambda held: 1 if held else 2, list, lambda held: held.append(1))
reading("length", lambda held: 1 + len(held), dict, set_first)
reading("last", lambda held: held[-1], lambda: [1], lambda held: held.append(3))
reading("set", lambda held: max(held), lambda: {1}, lambda held: held.add(3))
reading("renamed_key", lambda held: next(iter(held)), lambda: {1: 0}, lambda held: held.update({3: held.pop(1)}))
reading(
    "reordered",
    lambda held: next(iter(held)),
    lambda: collections.OrderedDict({1: 0, 3: 0}),
    lambda held: held.move_to_end(1),
)
reading("nested", lambda held: np.sum(held), lambda: ([[1.0]],), lambda held: set_first(held[0][0]))
reading("array_in_an_op", identity, lambda: np.ones(2, np.float32), set_first)
reading("array_view", lambda held: held.T * 2, lambda: np.ones(2, np.float32), set_first)
reading("array_shape", lambda held: len(held), lambda: np.ones(2), lambda held: held.resize(3, refcheck=False))
reading(
    "proxy",
    lambda pair: pair[1][0],
    lambda: ((held := {0: 1}), types.MappingProxyType(held)),
    lambda pair: set_first(pair[0]),
)
reading("bound_get", lambda get: get(0), lambda: {0: 1}.get, lambda get: set_first(get.__self__))
reading("partial", lambda f: f(), lambda: functools.partial(sum, [1]), lambda f: set_first(f.args[0]))
reading("context_variable", lambda v: v.get(1), lambda: contextvars.ContextVar("v"), lambda v: v.set(3))
reading(
    "weak_reference",
    lambda pair: pair[1]().t,
    lambda: ((box := Box(t=1.0)), weakref.ref(box)),
    lambda pair: setattr(pair[0], "t", 3),
)
reading("default_argument", lambda f: f(), lambda: lambda t=1: t, lambda f: setattr(f, "__defaults__", (3,)))
reading("reloaded_code", lambda f: f(), lambda: lambda: 1, lambda f: setattr(f, "__code__", (lambda: 3).__code__))
reading(
    "environment",
    lambda _: float(os.environ.get("GUARDED_SCALE", 1)),
    lambda: os.environ.pop("GUARDED_SCALE", None),
    lambda _: os.environ.update(GUARDED_SCALE="3"),
)


def set_scale(value=3.0):
    global SCALE
    SCALE = value


def imported_scale():
    from test_jit_guards import SCALE

    return SCALE


for name, read in {
    "global": lambda _: SCALE,
    "globals": lambda _: globals()["SCALE"],
    "eval": lambda _: eval("SCALE"),
    "comprehension": lambda _: sum([SCALE for _ in range(2)]),
    "import": lambda _: imported_scale(),
}.items():
    reading(name, read, lambda: set_scale(1.0), lambda _: set_scale())


@case
def closure_variable():
    t = 1.0

    def change():
        nonlocal t
        t = 3.0

    return lambda x: (lambda: x / t)(), change


@case
def result_of_a_cached_function():
    settings = functools.lru_cache(lambda: {"t": 1.0})
    return lambda x: x / settings()["t"], lambda: settings().update(t=3.0)


@case
def cleared_cache():
    box = Box(t=1.0)
    scale = functools.cache(lambda: box.t + 0.5)
    scale()
    return lambda x: x / scale(), lambda: (setattr(box, "t", 3.0), scale.cache_clear())


@case
def patched_method():
    class Model(nn.Module):
        def forward(self, x):
            return x

    return Model(), lambda: setattr(Model, "forward", lambda self, x: -x)


@case
def patched_call():
    base = type("Base", (), {"__call__": lambda self, x: x})
    derived = type("Derived", (base,), {})
    return derived(), lambda: setattr(derived, "__call__", lambda self, x: -x)


@case
def method_of_an_instance():
    layer = nn.Linear(2, 2)
    return layer, lambda: setattr(layer, "forward", bg.negative)


@case
def through_super():
    class Base:
        t = 1.0

        def scale(self):
            return self.t

    class Child(Base):
        def scale(self):
            return super().scale() * 2

    child = Child()
    return lambda x: x / child.scale(), lambda: setattr(Base, "t", 3.0)


@case
def replaced_head():
    model = nn.Sequential({"body": nn.Linear(2, 4), "head": nn.Linear(4, 10)})
    return model, lambda: setattr(model, "head", nn.Linear(4, 2))


@case
def renamed_attribute():
    model = nn.Module()
    model.a = 3

    def change():
        del model.a
        model.b = 3

    return nn.Sequential(lambda x: x * getattr(model, "b", 1)), change


@case
def attribute_of_a_module_through_vars():
    layer = nn.LayerNorm(2)
    return nn.Sequential(layer), lambda: vars(layer).update(eps=9.0)


@case
def class_of_a_module():
    layer = nn.Linear(2, 2)
    return nn.Sequential(layer), lambda: setattr(
        layer, "__class__", type("Other", (nn.Linear,), {"forward": lambda _, x: x})
    )


@case
def appended_layer():
    model = nn.Module()
    model.layers = [nn.Linear(2, 2)]
    return lambda x: functools.reduce(lambda y, f: f(y), model.layers, x), lambda: model.layers.append(bg.negative)


@case
def option_of_a_layer():
    layer = nn.LayerNorm(2)
    return layer, lambda: setattr(layer, "eps", 9.0)


@case
def added_parameter():
    model = nn.Module()
    model.parts = {"a": [bg.State(1.0)]}
    total = lambda x: x * sum(each.value for each in model.parameters().values())  # noqa: E731
    return total, lambda: model.parts["a"].append(bg.State(2.0))


@case
def parameter_in_the_place_of_none():
    layer = nn.Linear(2, 2, bias=False)
    return lambda x: x * len(layer.parameters()), lambda: setattr(layer, "bias", bg.State(bg.ones(2)))


def through(name, wrap):
    def made():
        held = {"t": 1.0}
        return wrap(lambda x: x * x / held["t"]), lambda: held.update(t=3.0)

    made.__name__ = f"through_{name}"
    case(made)


through("jit", lambda f: (inner := bg.jit(f)) and (lambda x: inner(x)))
through("grad", lambda f: bg.grad(lambda x: f(x).sum()))
through("scan", lambda f: lambda x: bg.scan(lambda carry, row: (carry, f(row)), None, x)[1])
through("cond", lambda f: lambda x: bg.cond(x[0] > 0, f, bg.negative, x))
through("custom_vjp", bg.custom_vjp)
through("partial", lambda f: functools.partial(lambda g, x: g(x), f))
through("decorator", lambda f: functools.wraps(f)(lambda *args: f(*args)))
through("sequential", nn.Sequential)


@case
def replaced_gradient_rule():
    function = bg.custom_vjp(identity)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return bg.grad(lambda x: function(x).sum()), lambda: function.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_change_is_followed(make):
    function, change = make()
    jitted = bg.jit(function)
    first = jitted(X).tolist()
    assert first == jitted(X).tolist() == function(bg.asarray(X)).tolist()
    assert traces_of(lambda: jitted(X)) == 0
    change()
    assert jitted(X).tolist() == function(bg.asarray(X)).tolist() != first


class Trainer(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 2)
        self.optimiser = bg.optim.SGD(self.parameters())
        self.step, self.losses, self.options, self.data = 0, [], {"t": 1.0, "epoch": 0}, np.zeros(3)

    def update(self, x):
        logging.getLogger(__name__).debug("tracing")
        with bg.options(threads=1):
            x = einops.array_api.rearrange(x, "(a b) -> a b", a=1) / self.options["t"] * len(self.data)
        loss, grads = nn.value_and_grad(self, lambda: self.layer(x).sum())()
        self.optimiser.step(grads)
        return loss


def test_what_was_not_read_may_change():
    trainer = Trainer()
    trainer.update(bg.asarray(X))
    update = bg.jit(trainer.update)
    update(X), update(X)

    def train():
        for number in range(3):
            trainer.step += 1
            trainer.losses.append(update(X))
            trainer.options |= {"epoch": number, "t": float("1")}
            trainer.data[:] = trainer.optimiser.lr = number
            trainer.note = Box()
            set_scale(number)

    assert traces_of(train) == 0


@pytest.mark.parametrize("name", ["parts", "__dict__"])
def test_a_module_is_followed_after_part_of_it_was_replaced_by_its_like(name):
    model = nn.Module()
    model.parts = [bg.State(1.0)]
    outer = nn.Module()
    outer.inner = model
    count = bg.jit(lambda: len(outer.parameters()))
    count(), count()
    setattr(model, name, getattr(model, name).copy())
    assert traces_of(lambda: (count(), count())) == 0
    if name == "parts":
        model.parts.append(bg.State(2.0))
    else:
        model.other = bg.State(2.0)
    assert count().item() == 2


def test_an_optimiser_may_be_rebound():
    weight = bg.State(0.0)
    optimiser = bg.optim.SGD({"w": weight}, lr=1)
    step = bg.jit(lambda: optimiser.step({"w": -1.0}))
    step()
    optimiser = bg.optim.SGD({"w": weight}, lr=10)
    step()
    assert (weight.value.item(), optimiser.steps) == (11, 1)


class Scaler:
    def __init__(self, t=1.0):
        self.t, self.child = t, Box(parent=self)

    @bg.jit
    def divide(self, x):
        return x / self.child.parent.t


def test_a_method_follows_its_object_and_lets_it_go():
    scaler = Scaler()
    assert scaler.divide(X).tolist() == [6, 12]
    scaler.t = 3
    assert scaler.divide(X).tolist() == [2, 4]
    copies = copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))
    for other in copies:
        other.t = 2
        assert other.divide(X).tolist() == [3, 6]
    gone = weakref.ref(scaler)
    del scaler
    gc.collect()
    assert gone() is None


def test_a_method_makes_no_cycle():
    class Plain:
        t = 2

        @bg.jit
        def divide(self, x):
            return x / self.t

    plain = Plain()
    plain.divide(X)
    gone = weakref.ref(plain)
    gc.disable()
    try:
        del plain
        assert gone() is None
    finally:
        gc.enable()


def test_the_attributes_of_an_argument_are_followed():
    class Named(Box):
        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    function = bg.jit(lambda x, box: x / box.t)
    for box in (Box(t=1), Named(t=1), Config()):
        assert function(X, box).tolist() == [6, 12]
        box.t = 3
        assert function(X, box).tolist() == [2, 4]
    assert function(X, Named(t=2)).tolist() == [3, 6]
    assert traces_of(lambda: function(X, Named(t=2))) == 0


def test_switching_back_costs_nothing_and_a_steady_change_warns_once():
    box = Box(t=1)
    function = bg.jit(lambda x: x / box.t)

    def run(values):
        for box.t in values:
            assert function(X).tolist() == (X / box.t).tolist()

    assert traces_of(lambda: run([1, 2, 3] * 5)) == 3
    with pytest.warns(RuntimeWarning, match="the attribute 't' of some Box changes") as caught:
        run(range(4, 50))
    assert [warning.filename for warning in caught] == [__file__]
    assert traces_of(lambda: run([49, 40, 1])) == 1


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(0), lambda rng: rng.normal(size=2)),
        (lambda: np.random.default_rng(0).normal, lambda normal: normal(size=2)),
        (lambda: np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random()),
        (lambda: np.random.RandomState(0), lambda rng: rng.randn(2)),
        (lambda: np.random.seed(0), lambda _: np.random.rand(2)),
        (lambda: random.Random(0), lambda rng: rng.gauss()),
        (lambda: random.seed(0), lambda _: random.random()),
        (itertools.count, next),
        (lambda: (each for each in range(9)), next),
        (lambda: [1, 2, 3, 4], list.pop),
        (lambda: np.zeros(1), lambda held: np.add(held, 1, out=held)),
        (list, lambda held: held.append(0) or len(held)),
        (list, lambda held: held.append(held[-1] + 1 if held else 0) or held[-1]),
        (lambda: Box(on=True), lambda box: setattr(box, "on", not box.on) or box.on),
    ],
)
def test_a_function_that_changes_what_it_reads_runs_rightly(make, draw):
    def results(wrap):
        held = make()
        function = wrap(lambda x: x + draw(held))
        return [function(bg.asarray(X)).tolist() for _ in range(4)]

    assert results(bg.jit) == results(identity)


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng().random(), lambda: random.Random().random()])
def test_an_unseeded_generator_draws_afresh(draw):
    function = bg.jit(lambda x: x * draw())
    assert function(X).tolist() != function(X).tolist()


@pytest.mark.parametrize("wraps", [False, True])
def test_a_python_counter_steps_the_optimiser_every_second_call(wraps):
    weight, count = bg.State(0.0), 0
    optimiser = bg.optim.SGD({"w": weight}, lr=1)

    @bg.jit
    def step():
        nonlocal count
        count = (count + 1) % 2 if wraps else count + 1
        if count % 2 == 0:
            optimiser.step({"w": -1.0})

    assert traces_of(lambda: [step() for _ in range(6)]) == (2 if wraps else 6)
    assert weight.value.item() == 3


def test_a_tensor_that_is_carried_in_python_is_refused_and_nothing_is_lost():
    first = bg.zeros(2)
    box = Box(h=first, cache=[first])

    def add(x):
        box.h = box.h + x

    def extend(x):
        box.cache.append(x)
        return bg.concat(box.cache)

    for function in (add, extend, add):
        with pytest.raises(bg.TracerError, match="keep that value in a State"):
            bg.jit(function)(X)
        assert box.h is first and [id(each) for each in box.cache] == [id(first)]


def test_what_is_only_written_costs_no_trace():
    box, log = Box(), []

    @bg.jit
    def function(x):
        log.append("traced")
        box.last, box.called = x, True
        return x

    for _ in range(3):
        box.called = False
        function(X)
        assert box.called
    assert log == ["traced"]


def test_a_value_that_is_made_once_settles():
    class Model:
        table = None

        @functools.cached_property
        def mask(self):
            return np.float32([1, 0])

        def __call__(self, x):
            if self.table is None:
                self.table = bg.arange(2) + 1
            return x * self.table * self.mask

    function = bg.jit(Model())
    assert traces_of(lambda: [function(X) for _ in range(5)]) == 2
    assert function(X).tolist() == [6, 0]


@pytest.mark.parametrize("nested", [False, True])
def test_changes_to_lists_and_dicts_among_the_arguments_reach_the_caller(nested):
    @bg.jit
    def inner(state, batch):
        state["total"] = state["total"] + batch.pop("x")
        state["seen"][0] = True
        return state["total"]

    function = bg.jit(lambda state, batch: inner(state, batch)) if nested else inner
    seen, other = [False], np.zeros(1)
    state = {"total": bg.zeros(2), "seen": seen}
    for number in (1, 2, 3, 4):
        batch = {"x": X, "other": other}
        assert function(state, batch).tolist() == state["total"].tolist() == (X * number).tolist()
        assert state["seen"] is seen == [True] and list(batch) == ["other"] and batch["other"] is other


def constants_of(function):
    variants = [variant for kept in function._traces._kept.values() for variant in kept]
    return {buffer for variant in variants for buffer in variant.runnable.traced.constants}


def test_a_captured_array_is_held_once_for_all_shapes():
    weight = np.ones((64, 64), np.float32)
    function = bg.jit(lambda x: x @ weight.T)
    for rows in range(1, 10):
        function(np.ones((rows, 64), np.float32))
    assert len(constants_of(function)) == 1


def test_the_old_values_of_a_captured_array_are_let_go(monkeypatch):
    weight = np.ones((64, 64), np.float32)
    monkeypatch.setattr(jit, "_MAX_STALE_BYTES", 2 * weight.nbytes)
    function = bg.jit(lambda x: x @ weight)
    for number in range(1, 12):
        weight[:] = number
        assert function(np.ones((1 + number % 5, 64), np.float32))[0, 0].item() == 64 * number
    assert len(constants_of(function)) == 3


def test_odd_names_stay_text():
    box = Box(**{"a or 1 or b": 1.0, "class": 1.0, "ﬁ": 1.0, "fi": 1.0})
    for name in list(vars(box)):
        function = bg.jit(lambda x, name=name: x / getattr(box, name))
        function(X)
        setattr(box, name, 3.0)
        assert function(X).tolist() == [2, 4]


def test_a_long_function_is_followed():
    box = Box(**{f"t{number}": 1 for number in range(300)})
    function = bg.jit(eval(f"lambda x: x * sum([{', '.join(f'box.{name}' for name in vars(box))}])", {"box": box}))
    function(X)
    box.t299 = 2
    assert function(X).tolist() == (X * 301).tolist()


def test_a_debugger_goes_on_seeing_lines():
    lines, box = [], Box(t=1)

    def debugger(frame, event, argument):
        if frame.f_code is function.__code__:
            lines.append(event)
            return debugger

    def function(x):
        return x / box.t

    jitted, earlier = bg.jit(function), sys.gettrace()
    sys.settrace(debugger)
    try:
        jitted(X), jitted(X)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert lines == ["call", "line", "return"]
    box.t = 3
    assert jitted(X).tolist() == [2, 4]


def test_a_trace_that_was_not_followed_to_its_end_is_not_kept():
    box = Box(t=1)
    function = bg.jit(lambda x: sys.settrace(None) or x / identity(box).t)
    function(X)
    box.t = 3
    assert function(X).tolist() == [2, 4]


def test_threads_trace_at_once():
    box = Box(t=3)
    function = bg.jit(lambda x: x / box.t)

    def call(length):
        with bg.options(eager=True):
            return function(np.full(length, 6, np.float32)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(12))) == [[2] * length for length in range(12)]


def test_threads_trace_at_once_under_an_audit_hook():
    script = """
import sys, time, numpy as np, brograph as bg
from concurrent.futures import ThreadPoolExecutor
sys.addaudithook(lambda event, _: event == "sys.settrace" and time.sleep(0.002))
with ThreadPoolExecutor(4) as pool:
    assert list(pool.map(lambda n: bg.jit(lambda x: x + n)(np.ones(1)).item(), range(20))) == list(range(1, 21))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=os.environ | {"BROGRAPH_EAGER": "1"})
