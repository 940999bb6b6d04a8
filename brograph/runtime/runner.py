"""Runs a table of kernel calls in one native call. `codegen/runner/runner.ll.j2` is the other side of these structs."""

import contextlib
import ctypes
import os
import struct
import threading
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from brograph.ir.buffer import ALIGNMENT, aligned_empty
from brograph.ir.lengths import round_up
from brograph.runtime.loader import load
from brograph.system.cpus import available_cores
from brograph.system.forks import repair_in_child

# The bases of an argument. Its word is `offset`, `arena + offset` or `data of arrays[base - FIRST_ARRAY] + offset`.
LITERAL, ARENA, FIRST_ARRAY = 0, 1, 2
# A base may also hold this many times the number of a cell, whose value is then added.
CELL = 2**32
# In place of a kernel's address.
JUMP, SIZING = 0, 1

MIN_SCRATCH_BYTES = 4096
# A worker's record is touched only when its thread starts, so room for many costs nothing.
MAX_THREADS = max(1024, os.cpu_count() or 1)

# In place of a check's number. A run pauses so that Python can handle its signals, or give it more memory.
PAUSED, NOT_STARTED = -1, -2

WORD_BYTES = 8
PAGE_BYTES = 4096
# Asking NumPy for a data pointer costs more than a whole run, so the native side reads it: it is the first field of an
# ndarray after the object header. The items of a tuple are likewise a ready-made C array of those objects.
_DATA_OFFSET = object.__basicsize__
_ITEMS_OFFSET = tuple.__basicsize__
_pack_request = struct.Struct("8q").pack
_unpack_word = struct.Struct("q").unpack_from


class KernelFault(Exception):
    """Check number `check` of step number `step` refused `value`."""

    def __init__(self, step: int, check: int, value: int) -> None:
        super().__init__(step, check, value)
        self.step, self.check, self.value = step, check, value


class Lent(int):
    """A number of threads that an OpenMP runtime lends, in the place of the pool's."""

    # The address of its `GOMP_parallel`.
    parallel: int


class Step(NamedTuple):
    """Calls the kernel at `address` for each task, or each of up to `shards` of one, in any order, on any thread.

    A negative count stands for a cell. `runtime/table.py` makes the arguments of a `JUMP` and of a `SIZING`.
    """

    address: int
    tasks: int
    flush_subnormals: bool
    arguments: Sequence[tuple[int, int]]
    shards: int = 1

    def words(self) -> list[int]:
        head = self.address, self.tasks, self.shards, int(self.flush_subnormals), len(self.arguments)
        return [*head, *chain(*self.arguments)]


class Timing(NamedTuple):
    """A step in a loop may have any number of turns, and the time is that of them all."""

    nanoseconds: int
    turns: int


class Table:
    """Steps in the form that the native runner reads. Threads may share one. It does not keep its kernels loaded."""

    __slots__ = ("address", "arena_bytes", "array_count", "scratch_bytes", "step_count", "words")

    def __init__(self, steps: Iterable[Step], arena_bytes: int, scratch_bytes: int, most_arguments: int = 0) -> None:
        """Tables that run in turn in one workspace must agree on the `most_arguments` of a kernel."""
        records = []
        bases = {ARENA}
        # Packed a step at a time: as Python objects, a large model's words take megabytes that the process then keeps.
        for step in steps:
            words = step.words()
            try:
                record = array("q", words)
            except OverflowError:
                record = array("q", [word - 2**64 if 2**63 <= word < 2**64 else word for word in words])
            records.append(record.tobytes())
            if step.address != SIZING:
                most_arguments = max(most_arguments, len(step.arguments))
            bases.update(words[5::2])
        # Each thread resolves a step's arguments at the end of its scratch, where any number fit.
        words_bytes = round_up(most_arguments * WORD_BYTES, ALIGNMENT)
        self.step_count = len(records)
        self.words = array("q", b"".join([array("q", [self.step_count, words_bytes]).tobytes(), *records]))
        self.address = self.words.buffer_info()[0]
        self.array_count = max(base % CELL for base in bases) + 1 - FIRST_ARRAY
        self.arena_bytes = arena_bytes
        self.scratch_bytes = max(scratch_bytes, MIN_SCRATCH_BYTES) + words_bytes

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a Table holds addresses, so it cannot be copied or pickled")


def references(arrays: Sequence[np.ndarray]) -> bytes:
    """The `constants` of a run: arrays that are the same on each call. The caller keeps them alive."""
    for item in arrays:
        if not isinstance(item, np.ndarray):
            raise TypeError(f"a kernel's constant must be a NumPy array, not {type(item).__name__}")
    return array("Q", map(id, arrays)).tobytes()


class _WorkspaceRecord(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("arena", "arena_bytes", "scratch", "scratch_stride"),
            *("fault_step", "fault_check", "fault_value", "fault_task", "fault_lock"),
            *("wanted_arena", "wanted_scratch", "arena_in_use"),
        )
    )


class Workspace:
    """The memory that one run works in: an arena, scratch for each thread, and the record of a fault."""

    __slots__ = ("_record", "_scratch", "address", "arena", "arena_bytes", "scratch_bytes", "threads")

    def __init__(self) -> None:
        self._record = _WorkspaceRecord()
        self.address = ctypes.addressof(self._record)
        self.arena = self._scratch = _aligned(0)
        self._record.arena = self.arena.ctypes.data
        self.arena_bytes = self.scratch_bytes = self.threads = 0

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        _idle.append(self)

    @property
    def nbytes(self) -> int:
        return self.arena.nbytes + self._scratch.nbytes

    def reserve(self, arena_bytes: int, scratch_bytes: int, threads: int, in_use: int = 0) -> None:
        """Grows whatever is too small. An arena that grows keeps only its first `in_use` bytes."""
        if arena_bytes > self.arena_bytes:
            # Lengths that creep upwards would otherwise pay for fresh pages on every call. Spare ones are not touched.
            size = max(arena_bytes, self.arena_bytes + self.arena_bytes // 4)
            arena = _aligned(size)
            arena[:in_use] = self.arena[:in_use]
            address = arena.ctypes.data
            # One statement with no call, in which no signal's handler runs.
            self.arena, self._record.arena, self.arena_bytes, self._record.arena_bytes = arena, address, size, size
        threads = min(max(threads, self.threads, 1), MAX_THREADS)
        if scratch_bytes > self.scratch_bytes or threads > self.threads:
            # Whole pages, because prefetchers run on to the end of one and would take a neighbour's lines.
            stride = round_up(max(scratch_bytes, self.scratch_bytes, MIN_SCRATCH_BYTES), PAGE_BYTES)
            self.threads = self.scratch_bytes = 0
            self._scratch = _aligned(threads * stride)
            self._record.scratch, self._record.scratch_stride = self._scratch.ctypes.data, stride
            self.threads, self.scratch_bytes = threads, stride

    def cell(self, number: int) -> int:
        return _unpack_word(self.arena.data, number * WORD_BYTES)[0]

    def forget_stop(self) -> None:
        self._record.fault_check = NOT_STARTED

    def stop(self) -> tuple[int, int]:
        """Why the last run left off (0 at its end, a check, `PAUSED` or `NOT_STARTED`), and at which step."""
        return self._record.fault_check, self._record.fault_step


# The last one used is the next one lent, so it is still in the CPU's caches. Popping and appending are atomic: there is
# no lock for a signal handler or a forked child to find held.
_idle: list[Workspace] = []


def release_workspaces(larger_than: int = 0) -> None:
    """Frees the idle workspaces that hold more than `larger_than` bytes."""
    kept = []
    with contextlib.suppress(IndexError):
        while True:
            workspace = _idle.pop()
            if workspace.nbytes <= larger_than:
                kept.append(workspace)
    _idle.extend(reversed(kept))


class Runner:
    """The native runner and its threads. A process needs one, and any thread may call it."""

    def __init__(self, object_code: bytes) -> None:
        names = "start", "resume", "run_lent", "pool_create", "touch"
        library = load([object_code], [f"brograph_{name}" for name in names])
        library.keep_forever()  # Workers run this code until the process ends.
        self._touch = library["brograph_touch"]
        pool_maker = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int64, ctypes.c_int64)
        self._create_pool = pool_maker(library["brograph_pool_create"])
        self._renew_pool()
        # A child has none of the workers, and may have inherited the old pool in the middle of a step.
        repair_in_child("pool", self._renew_pool)
        # With no argument types, ctypes passes bytes as a pointer by its shortest path.
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64)(library["brograph_start"])
        self._resume = ctypes.CFUNCTYPE(ctypes.c_int64)(library["brograph_resume"])
        lent_arguments = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_void_p
        self._run_lent = ctypes.CFUNCTYPE(ctypes.c_int64, *lent_arguments)(library["brograph_run_lent"])

    def _renew_pool(self) -> None:
        """Its workers start when a run first needs them. It is never freed, as they may watch it during the exit.

        Without memory for one it is 0, which the runner takes to mean the calling thread alone.
        """
        self._pool: int = self._create_pool(MAX_THREADS, available_cores())

    def run(
        self,
        table: Table,
        arrays: Sequence[np.ndarray],
        threads: int,
        constants: bytes = b"",
        workspace: Workspace | None = None,
        _timings: int = 0,
    ) -> None:
        """Runs every step on up to `threads` threads, with the GIL released, or raises `KernelFault`.

        `arrays` must be NumPy arrays that suit the kernels: nothing here checks. `constants`, from `references`, are
        numbered after them. A long run pauses now and then, so a signal's handler may raise between two steps.
        """
        arrays = tuple(arrays)
        count = len(arrays)
        if count < table.array_count and count + len(constants) // WORD_BYTES < table.array_count:
            raise ValueError(f"the table needs {table.array_count} arrays, not {count + len(constants) // WORD_BYTES}")
        if workspace is None:
            try:
                space = _idle.pop()
            except IndexError:
                space = Workspace()
        elif table.arena_bytes > workspace.arena_bytes:
            raise ValueError(f"the table needs an arena of {table.arena_bytes} bytes, not {workspace.arena_bytes}")
        else:
            space = workspace
        try:
            if (
                table.arena_bytes > space.arena_bytes
                or table.scratch_bytes > space.scratch_bytes
                or threads > space.threads
            ):
                space.reserve(table.arena_bytes, table.scratch_bytes, threads)
            items = id(arrays) + _ITEMS_OFFSET
            request = _pack_request(
                self._pool, table.address, space.address, threads, _timings, _DATA_OFFSET, items, count
            )
            request += constants
            if self._run_lent(request, 0, 1, threads.parallel) if type(threads) is Lent else self._run(request):
                self.resume(table, arrays, threads, constants, space, _timings)
        finally:
            if workspace is None:
                _idle.append(space)

    def resume(
        self,
        table: Table,
        arrays: Sequence[np.ndarray],
        threads: int,
        constants: bytes,
        workspace: Workspace,
        timings: int = 0,
    ) -> None:
        """Takes a run that has left off to its end, or raises its `KernelFault`. The arguments are the run's own."""
        arrays = tuple(arrays)
        items = id(arrays) + _ITEMS_OFFSET
        # No other thread handles signals, so a pause would only make it queue for the GIL.
        may_pause = threading.get_ident() == threading.main_thread().ident
        header = table.address, workspace.address, threads, timings, _DATA_OFFSET, items, len(arrays)
        record = workspace._record
        while True:
            if record.fault_check == PAUSED and record.wanted_arena:
                workspace.reserve(record.wanted_arena, record.wanted_scratch, threads, record.arena_in_use)
            request = _pack_request(self._pool, *header) + constants
            # A handler may take the run to its end. Python runs none between this test and this call.
            if type(threads) is Lent:
                if record.fault_check != PAUSED or not self._run_lent(
                    request, record.fault_step, may_pause, threads.parallel
                ):
                    break
            elif record.fault_check != PAUSED or not self._resume(request, may_pause):
                break
        if record.fault_check:
            raise KernelFault(record.fault_step, record.fault_check, record.fault_value)

    def profile(
        self,
        table: Table,
        arrays: Sequence[np.ndarray],
        threads: int,
        constants: bytes = b"",
        workspace: Workspace | None = None,
    ) -> list[Timing]:
        """As `run`, and times each step."""
        timings = array("q", [0, 0]) * table.step_count
        self.run(table, arrays, threads, constants, workspace, timings.buffer_info()[0])
        return list(map(Timing, timings[::2], timings[1::2]))

    def touch(self, memory: np.ndarray, threads: int) -> None:
        """Has each thread write first to its share of new memory, whose pages the system then puts beside its core."""
        step = Step(self._touch, memory.nbytes // PAGE_BYTES, False, [(FIRST_ARRAY, 0)])
        self.run(Table([step], 0, 0), [memory], threads)

    def workspace(self, arena_bytes: int, scratch_bytes: int, threads: int) -> Workspace:
        """Lends, for a `with` block, a workspace whose arena of at least `arena_bytes` lasts from run to run."""
        try:
            space = _idle.pop()
        except IndexError:
            space = Workspace()
        if arena_bytes > space.arena_bytes or scratch_bytes > space.scratch_bytes or threads > space.threads:
            space.reserve(arena_bytes, scratch_bytes, threads)
        return space


def _aligned(size: int) -> np.ndarray:
    """Bytes that start on a page. NumPy asks for huge pages when there are many."""
    return aligned_empty((size,), np.dtype(np.uint8), PAGE_BYTES)
