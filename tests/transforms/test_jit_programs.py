"""`jit` with the objects that ordinary programs hold: settings, proxies, hooks, vocabularies and debuggers."""

import collections
import gc
import io
import pdb
import sys
import types
import weakref

import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.transforms import jit

X = np.float32([6, 12])


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


def assert_followed(function, change, harmless=lambda: None):
    jitted = bg.jit(function)
    first = jitted(X).tolist()
    harmless()
    traces = bg.stats().traces
    assert jitted(X).tolist() == first
    assert bg.stats().traces == traces
    change()
    assert jitted(X).tolist() == function(bg.asarray(X)).tolist() != first


class Settings(dict):
    def item(self, name):
        return super().get(name)


@pytest.mark.parametrize("hook", [dict.get, dict.__getitem__, lambda self, name: self[name]])
def test_items_that_are_read_as_attributes_are_followed(hook):
    config = type("Config", (dict,), {"__getattr__": hook, "__setattr__": dict.__setitem__})(scale=2.0, epoch=0)
    assert_followed(lambda x: x * config.scale, lambda: config.update(scale=3.0), lambda: config.update(epoch=1))


def test_an_item_that_is_assigned_as_an_attribute_is_assigned_by_every_call():
    config = type("Config", (dict,), {"__getattr__": dict.get, "__setattr__": dict.__setitem__})()

    @bg.jit
    def function(x):
        config.called = True
        return x

    for _ in range(3):
        config.called = False
        function(X)
        assert config.called


def test_a_container_that_is_read_through_super_is_followed():
    config = Settings(scale=2.0)
    assert_followed(lambda x: x * config.item("scale"), lambda: config.update(scale=3.0))


def test_an_object_is_not_asked_for_attributes_that_the_function_does_not_read():
    class Config:
        __slots__ = ("items",)

        def __getattr__(self, name):
            return self.items[name]

    config = Config()
    config.items = {"scale": 2.0}
    assert_followed(lambda x: x * config.scale, lambda: config.items.update(scale=3.0))


def test_what_a_module_gives_on_demand_is_followed():
    module, values = types.ModuleType("settings"), {"scale": 2.0}
    module.__getattr__ = lambda name: values.get(name)
    assert_followed(lambda x: x * module.scale, lambda: values.update(scale=3.0))


def test_a_row_of_a_record_array_is_followed():
    table = np.ones(2, [("scale", "float32")])
    row = table[0]
    assert_followed(lambda x: x * float(row["scale"]), lambda: table.fill(3))


def test_a_weak_proxy_is_followed():
    class Trainer:
        scale = 2.0

        def scaled(self, x):
            return x * self.scale

    trainer = Trainer()
    parents = [weakref.proxy(trainer), weakref.proxy(Trainer())]
    assert_followed(lambda x: parents[0].scaled(x) * len([*parents]), lambda: setattr(trainer, "scale", 3.0))


def test_what_an_extension_reads_of_its_argument_is_followed():
    core = pytest.importorskip("pydantic_core")
    number = core.core_schema.model_field(core.core_schema.float_schema())

    class Config:
        __pydantic_extra__ = None

    schema = core.core_schema.model_schema(Config, core.core_schema.model_fields_schema({"scale": number}))
    serialiser, config = core.SchemaSerializer(schema), Config()
    config.scale = 2.0
    assert_followed(lambda x: x * serialiser.to_python(config)["scale"], lambda: setattr(config, "scale", 3.0))


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_container_that_is_cleared_first_may_collect_tensors(kind):
    activations, box = kind(), types.SimpleNamespace(scale=2.0)

    def function(x):
        activations.clear()
        activations.append(x * box.scale)
        return sum(activations)

    assert_followed(function, lambda: setattr(box, "scale", 3.0))


def test_in_depends_on_one_item_of_a_dict():
    vocabulary = {"a": 0}
    assert_followed(
        lambda x: x * (1 + ("b" in vocabulary)), lambda: vocabulary.update(b=2), lambda: vocabulary.update(c=1)
    )


def test_a_vocabulary_in_a_module_costs_no_call_for_each_word():
    def calls(words):
        model, events = nn.Linear(2, 2), []
        model.vocabulary = dict.fromkeys(range(words), 0)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            model.parameters()
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(1000) < calls(1) + 100


def test_old_data_sets_are_let_go(monkeypatch):
    monkeypatch.setattr(jit, "_MAX_STALE_BYTES", 1000)
    box, old = types.SimpleNamespace(), []
    function = bg.jit(lambda x: x / len(box.data))
    for length in range(1000, 1004):
        box.data = np.zeros(length)
        old.append(weakref.ref(box.data))
        function(X)
    gc.collect()
    assert [each() is None for each in old] == [True, True, True, False]


def test_a_breakpoint_steps_by_lines(capsys):
    output, earlier = io.StringIO(), sys.gettrace()

    def function(x):
        commands = io.StringIO("next\nnext\np scale * 21\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False).set_trace()
        scale = 2
        scaled = x * scale
        return scaled + 1

    try:
        assert bg.jit(function)(X).tolist() == [13, 25]
    finally:
        sys.settrace(earlier)
    assert "-> scaled = x * scale" in output.getvalue() and "(Pdb) 42" in output.getvalue()
    assert not capsys.readouterr().out


def test_requires_grad_on_a_state_points_to_freeze():
    weight = nn.Linear(2, 2).weight
    with pytest.raises(AttributeError, match=r"freeze\(\)"):
        weight.requires_grad = False
    assert not hasattr(weight, "requires_grad")


@pytest.mark.parametrize("key", [("layer", 1), nn.Linear(1, 1)])
def test_a_hook_may_hand_a_tensor_on_under_a_tuple_or_a_module(key):
    activations, box = {}, types.SimpleNamespace(scale=2.0)

    def function(x):
        activations[key] = x * box.scale
        return activations[key] + 1

    assert_followed(function, lambda: setattr(box, "scale", 3.0))


def store_by_computed_key(metrics, value):
    metrics["LOSS".lower()] = value


@pytest.mark.parametrize("store", [store_by_computed_key, lambda metrics, value: metrics.update(loss=value)])
def test_a_dict_that_is_only_updated_may_take_tensors_and_takes_numbers_at_every_call(store):
    metrics, box = {}, types.SimpleNamespace(scale=2.0)
    assert_followed(lambda x: store(metrics, x) or x * box.scale, lambda: setattr(box, "scale", 3.0))
    function = bg.jit(lambda x: store(metrics, 1.5) or x)
    for _ in range(3):
        metrics["loss"] = 0
        function(X)
        assert metrics == {"loss": 1.5}
    metrics["loss"] = bg.zeros(2)
    with pytest.raises(bg.TracerError, match="State"):
        bg.jit(lambda x: store(metrics, metrics["loss"] + x))(X)


@pytest.mark.parametrize("row", [tuple, list])
def test_a_row_of_results_holds_no_state(row):
    count = bg.State(np.int64(0))

    def step(x):
        count.value = count.value + 1
        return row([x + 1, x + 2])

    for each in bg.jit(step), bg.compile(step, bg.Spec((), "int64")):
        assert [result.item() for result in each(np.array(1))] == [2, 3]
