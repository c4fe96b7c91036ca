"""Threads that share a step. All run the same function, and claim each stage's tasks until none is left.

Each has a queue of neighbouring tasks, so that it reads memory in one run, and then takes from the others'.
Nobody waits for a thread, only for claimed tasks, so a late or descheduled thread holds up no one.
"""

import atexit
import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from conversation.kernels.cpu.compiling import inlined, kernel, target_has
from conversation.kernels.cpu.emit import I8, call
from conversation.kernels.cpu.lanes import instruction

_APART = 16  # words, which put each count on a cache line of its own
_STAGE_START, _STAGE_END, _ITEMS, _TASK, _HELD, _EMPTIED = range(6)
_SPINS_BEFORE_YIELDING = 200
# A few milliseconds. A helper that sleeps between steps is often woken on the caller's own core.
_YIELDS_BEFORE_SLEEPING = 5000
# Several tasks a thread, so that fast cores can take over from slow ones.
_TASKS_PER_THREAD = 8

if sys.platform == "win32":
    _os_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _os_yield = ctypes.CDLL(None).sched_yield
llvmlite.binding.add_symbol("conversation_yield", ctypes.cast(_os_yield, ctypes.c_void_p).value)


class Member(NamedTuple):
    """One thread's view of a step."""

    counts: NDArray[np.int64]  # shared: the step's tasks claimed from each queue, and then all finished
    steps: NDArray[np.int64]  # shared: how many steps have begun
    step: int
    own: NDArray[np.int64]
    number: int
    threads: int


class Crew:
    """The calling thread, and helpers that sleep when no step follows soon."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._steps = np.zeros(16, np.int64)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            helper = threading.Thread(target=_serve, args=(inbox,), name="conversation-kernels", daemon=True)
            helper.start()
            _helpers[helper] = inbox
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Callable[..., Any], *operands: Any) -> None:
        """Runs `function(member, *operands)` to its end. It must `enter` first and `leave` last."""
        shared = np.zeros((self.threads + 1, _APART), np.int64), self._steps, int(self._steps[0]) + 1
        first, *others = (
            Member(*shared, np.zeros(16, np.int64), n, self.threads) for n in range(self.threads)
        )
        for inbox, member in zip(self._inboxes, others, strict=True):
            inbox.put((function, member, *operands))
        function(first, *operands)


_helpers: weakref.WeakKeyDictionary[threading.Thread, SimpleQueue[Any]] = weakref.WeakKeyDictionary()


@atexit.register
def _dismiss_all() -> None:
    """A helper may be the last to hold a tensor, and freeing one while the interpreter exits aborts."""
    for helper, inbox in list(_helpers.items()):
        inbox.put(None)
        helper.join()


def _serve(inbox: SimpleQueue[Any]) -> None:
    while work := inbox.get():
        # An error can only come of compiling, and the calling thread raises the same one.
        with contextlib.suppress(Exception):
            work[0](*work[1:])
        del work  # or a sleeping helper would keep the model alive


@instruction(types.int64)
def _read(builder: Any, count: Any) -> Any:
    return builder.load_atomic(count, "acquire", 8)


@instruction(types.none)
def _add(builder: Any, count: Any, amount: Any) -> None:
    builder.atomic_rmw("add", count, amount, "acq_rel")


@instruction(types.boolean)
def _increment_from(builder: Any, count: Any, expected: Any) -> Any:
    following = builder.add(expected, expected.type(1))
    return builder.extract_value(builder.cmpxchg(count, expected, following, "acq_rel", "acquire"), 1)


@instruction(types.none)
def _pause(builder: Any) -> None:
    if target_has("sse2"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.none)
def _yield(builder: Any) -> None:
    call(builder, "conversation_yield", ir.IntType(32))


@instruction(types.none)
def _align_stack(builder: Any) -> None:
    """Without a variable that needs it, LLVM spills vectors across cache lines, which can cost a quarter."""
    variable = cgutils.alloca_once(builder, I8)
    variable.align = 64
    builder.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], True)


@inlined
def enter(member: Member) -> None:
    # Only now, with the GIL let go, so that a lingering helper can take it without sleeping.
    if member.number == 0:
        _add(member.steps, (0,), 1)


@inlined
def leave(member: Member) -> None:
    if member.number > 0:
        for _ in range(_YIELDS_BEFORE_SLEEPING):
            if _read(member.steps, (0,)) > member.step:
                break
            _yield()


@inlined
def begin(member: Member, items: int) -> None:
    """Opens a stage of so many independent items, which cost about the same."""
    begin_in(member, items, min(items, member.threads * _TASKS_PER_THREAD))


@inlined
def begin_in(member: Member, items: int, tasks: int) -> None:
    """Every queue gets as many tasks as the others, so a few may be empty."""
    _align_stack()  # here, because every kernel begins a stage
    own = member.own
    own[_STAGE_START] = own[_STAGE_END]
    own[_STAGE_END] += -(-tasks // member.threads)
    own[_ITEMS], own[_EMPTIED] = items, 0


@inlined
def claimed(member: Member) -> range:
    """The items of the task that this thread holds."""
    own = member.own
    tasks, items = (own[_STAGE_END] - own[_STAGE_START]) * member.threads, own[_ITEMS]
    # Rounded up, so that a lone item falls to the calling thread.
    return range(-(-items * own[_TASK] // tasks), -(-items * (own[_TASK] + 1) // tasks))


@kernel
def claim(member: Member) -> bool:
    """Finishes this thread's task and takes another. False comes only once the whole stage is finished."""
    counts, own = member.counts, member.own
    start, end = own[_STAGE_START], own[_STAGE_END]
    while own[_EMPTIED] < member.threads:
        queue = (member.number + own[_EMPTIED]) % member.threads
        task = _read(counts, (queue, 0))
        if task >= end:
            own[_EMPTIED] += 1
        elif _increment_from(counts, (queue, 0), task):
            own[_TASK], own[_HELD] = queue * (end - start) + task - start, own[_HELD] + 1
            return True
    if own[_HELD]:
        _add(counts, (member.threads, 0), own[_HELD])
    own[_HELD] = spins = 0
    while _read(counts, (member.threads, 0)) < end * member.threads:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            _pause()
        else:
            _yield()
    return False
