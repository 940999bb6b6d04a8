"""Turns a graph into something that runs, under the options in force.

What only compiling needs (the passes, networkx, Jinja) is imported when the caches miss.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from brograph.codegen.target import Target, parse_target
from brograph.compiler import options, progress
from brograph.compiler.store import Store, store_for
from brograph.ir.bodies import nested_nodes
from brograph.ir.buffer import Buffer, aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph
from brograph.ir.node import Array
from brograph.ir.primitives.custom import PAUSE
from brograph.ir.text import parse_graph
from brograph.runtime.compiled import Code, Compiled
from brograph.runtime.counters import Counters, counters
from brograph.runtime.eager import Interpreted
from brograph.runtime.executable import Allocator, Bound, Executable
from brograph.runtime.loader import load
from brograph.runtime.plan import Fold, KernelStep, Plan
from brograph.runtime.runner import Runner
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import reading
from brograph.system.recent import Recent, keep_newest

if TYPE_CHECKING:
    from brograph.codegen.units import Unit
    from brograph.compiler.planner import Planned

_RUNNER = "runner"
# How many values folded from one weight are kept with it.
_MAX_DERIVED = 8
# A smaller weight is likely to get pages that the process has used before.
_SPREAD_BYTES = 2**20

_loaded: Recent[Code] = Recent(256)
# The sizes that lazy and jitted code has had so far, by which it is specialised.
_steady: Recent[dict[str, int]] = Recent(4096)
_process_runner: Runner | None = None


class Foreign(NamedTuple):
    """An `Executable` for a CPU that this one cannot stand in for. Its program can be saved, but not called."""

    target: str

    def bind(self, symbols: Mapping[str, int], allocate: Allocator | None = None) -> Bound:
        raise _cannot_run(self.target)

    def with_weights(self, weights: Sequence[Buffer]) -> "Foreign":
        return self


def build(graph: Graph, weights: Sequence[Buffer], specialise: bool = False) -> Executable:
    """`graph` holds no `constant` node, and `weights` has a buffer for each input that is marked as one, in order.

    With `specialise`, kernels take every static length as a constant, even one that has been seen to change.
    """
    if options.EAGER.get():
        return Interpreted(graph, weights)
    target = parse_target(options.TARGET.get())
    if not target.runs_here():
        return Foreign(target.spelling)
    return with_weights(_code_for(graph, target, specialise, counters), weights)


def with_weights(code: Code, weights: Sequence[Buffer]) -> Compiled:
    return Compiled(code, [], folded, counters).with_weights(weights, spread_empty)


def ahead_of_time(graph: Graph, target: Target) -> tuple[Plan, list[bytes], bytes]:
    """A program's plan, its objects and the runner's, for a target that need not run here."""
    store = store_for(options.CACHE_DIR.get(), target)
    return *_plan_and_objects(graph, store, True, counters), runner_code(store)


def link(plan: Plan, objects: Sequence[bytes], runner_object: bytes | None = None) -> Code:
    """`runner_object` saves compiling the runner, if the process has none yet."""
    return Code(plan, load(objects, launched(plan)), _runner(runner_object))


def spread_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Memory for a weight. If the thread that fills it touched it first, it would all lie beside one socket."""
    memory = aligned_empty(shape, dtype)
    if memory.nbytes >= _SPREAD_BYTES and not options.EAGER.get() and (threads := options.THREADS.get()) > 1:
        _runner().touch(memory, threads)
    return memory


def _runner(runner_object: bytes | None = None) -> Runner:
    global _process_runner
    if _process_runner is None:
        runner = Runner(runner_object or runner_code(store_for(options.CACHE_DIR.get(), parse_target("host"))))
        # Another thread may have been first, and two pools would compete for the cores.
        _process_runner = _process_runner or runner
    return _process_runner


@progress.shown()
def build_afresh(graph: Graph, weights: Sequence[Buffer]) -> tuple["Planned", Compiled]:
    """As `build` does for a program, but with the planner's decisions, which a cached plan does not keep."""
    with uninterrupted():
        from brograph.compiler.planner import make_plan

    target = parse_target(name := options.TARGET.get())
    if not target.runs_here():
        raise _cannot_run(name)
    planned = make_plan(graph, target)
    objects = object_codes(planned.units, store_for(options.CACHE_DIR.get(), target), counters)
    return planned, with_weights(link(planned.plan, objects), weights)


def folded(fold: Fold, sources: Sequence[Buffer]) -> Buffer:
    """Computes a folded weight, or finds it with the first weight that it comes from."""
    derived, key = sources[0].derived, (fold.graph, *sources[1:])
    result = derived.get(key)
    if result is None:
        uncounted, target = Counters(), parse_target(options.TARGET.get())
        target = target if target.runs_here() else parse_target("host")
        compiled = Compiled(_code_for(parse_graph(fold.graph), target, False, uncounted), [], folded, uncounted)
        arrays = [source.borrow() for source in sources]
        with reading(*arrays):
            (array,) = compiled.bind({}).run(arrays, options.THREADS.get())
        result = derived[key] = Buffer(array)
        keep_newest(derived, _MAX_DERIVED)
    return result


def keep_folded(fold: Fold, sources: Sequence[Buffer], result: Buffer) -> None:
    """Gives `folded` a result that was computed elsewhere."""
    sources[0].derived[fold.graph, *sources[1:]] = result


def object_codes(units: Mapping[str, "Unit"], store: Store, counted: Counters) -> list[bytes]:
    """The code of each unit, compiled if the store does not have it."""
    with uninterrupted():
        from brograph.codegen import llvm
        from brograph.codegen.render import templates_kept_in
        from brograph.codegen.units import Kernel

    codes = {symbol: code for symbol in units if (code := store.object_code(symbol)) is not None}
    counted.cache_hits += sum(isinstance(units[symbol], Kernel) for symbol in codes)
    missing = [symbol for symbol in units if symbol not in codes]

    def sources() -> Iterator[tuple[str, Target]]:
        for number, symbol in enumerate(missing, len(codes) + 1):
            progress.report(f"compiling kernel {number} of {len(units)}")
            yield units[symbol].source(store.target), store.target.using(units[symbol].extras(store.target))

    threads = options.THREADS.get() if len(missing) > 1 else 1
    with templates_kept_in(store):
        for symbol, code in zip(missing, llvm.object_codes(sources(), threads), strict=True):
            store.keep_object_code(symbol, code)
            codes[symbol] = code
            counted.kernels_compiled += isinstance(units[symbol], Kernel)
    return [codes[symbol] for symbol in units]


def runner_code(store: Store) -> bytes:
    code = store.object_code(_RUNNER)
    if code is None:
        with uninterrupted():
            from brograph.codegen import llvm
            from brograph.codegen.render import render

        code = llvm.object_code(render("runner", target=store.target), store.target.using(()))
        store.keep_object_code(_RUNNER, code)
    return code


def _code_for(graph: Graph, target: Target, specialise: bool, counted: Counters) -> Code:
    store = store_for(options.CACHE_DIR.get(), target)
    key = (store, graph.structure, specialise)
    code = _loaded.use(key)
    if code is None:
        return _loaded.put(key, link(*_plan_and_objects(graph, store, specialise, counted)))
    counted.cache_hits += len(launched(code.plan))
    return code


def _plan_and_objects(graph: Graph, store: Store, specialise: bool, counted: Counters) -> tuple[Plan, list[bytes]]:
    # A user's function cannot be told from another by its text.
    is_storable = all(node.name != "custom" or node.attributes.function is PAUSE for node in nested_nodes(graph))
    plan = store.plan(graph, specialise) if is_storable else None
    objects: Sequence[bytes | None] = [] if plan is None else [store.object_code(symbol) for symbol in plan.symbols]
    if plan is None or None in objects:
        with uninterrupted():
            from brograph.compiler.planner import make_plan

        with progress.shown():
            planned = make_plan(graph, store.target, None if specialise else _steady)
            plan, objects = planned.plan, object_codes(planned.units, store, counted)
        if is_storable:
            store.keep_plan(graph, specialise, plan)
    else:
        counted.cache_hits += len(launched(plan))
    return plan, [each for each in objects if each is not None]


def launched(plan: Plan) -> list[str]:
    return list({step.symbol for step in plan.steps if isinstance(step, KernelStep)})


def _cannot_run(target: str) -> ValueError:
    return ValueError(f"code for the target {target!r} cannot run on this CPU, which is {parse_target('host').name}")
