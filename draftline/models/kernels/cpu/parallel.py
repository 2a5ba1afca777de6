"""`parallel_for`: a loop in a kernel whose tasks are shared among a team of threads.

A step has hundreds of such loops, each of about 100 microseconds. OpenMP ends each with a barrier that every thread
must reach, so on a busy machine most of them wait several milliseconds for a thread that has lost its core. Here:

- Any thread takes any task, and the caller waits only for tasks that have begun.
- A thread that has waited for longer than a task should take yields its core, but stays runnable. The team's threads
  then lose and regain their cores together, and the scheduler credits them for the wait, which it does not for sleep.

A team is an int64 array that its threads share. `threads` starts them.
"""

import platform
import time
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftline.models.kernels.cpu.simd import INT32, INT64, Longs, call, intrinsic, kernel

# The fields of a team. Those that are written while another thread polls have a cache line of their own.
THREADS, SPIN_NS, _IN_USE, _FAILED = 0, 1, 16, 17
_UNCLAIMED, _COUNT, _FUNCTION, _ARGUMENTS = 32, 33, 34, 35
_FINISHED = 48
TEAM_FIELDS = 64

_TASK = ir.FunctionType(INT64, [INT64, INT64])  # (index, address of the arguments) -> whether it raised
_CLOCK = time.CLOCK_MONOTONIC
_HAS_PAUSE = platform.machine() == "x86_64"


@intrinsic
def parallel_for(typing_context: Any, team: Any, count: Any, task: Any, arguments: Any) -> Any:
    """Call the kernel `task(index, *arguments)` for each index below `count`, in any order and on any thread."""
    task_types = (types.int64, *arguments)
    task.dispatcher.compile(task_types)
    run_types = (team, types.int64, types.int64, types.int64)
    _run.compile(run_types)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = cgutils.alloca_once_value(builder, _borrowed(context, builder, arguments, args[3]))
        function = _task_function(context, builder.module, task.dispatcher.overloads[task_types], stored.type)
        run = _run.overloads[run_types]
        context.add_linking_libs([run.library])
        addresses = [builder.ptrtoint(pointer, INT64) for pointer in (function, stored)]
        context.call_internal(builder, run.fndesc, run.signature, [args[0], args[1], *addresses])
        return context.get_dummy_value()

    return types.none(team, types.int64, task, arguments), codegen


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """`value`, with its arrays' reference counts left out: threads would contend for them with every slice."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        return array._getvalue()
    members: Any = kind if isinstance(kind, types.BaseTuple) else ()
    for index, member in enumerate(members):
        borrowed = _borrowed(context, builder, member, builder.extract_value(value, index))
        value = builder.insert_value(value, borrowed, index)
    return value


def _task_function(context: Any, module: Any, compiled: Any, arguments_pointer: Any) -> Any:
    """Wrap a compiled kernel in a function of type `_TASK`."""
    function = ir.Function(module, _TASK, module.get_unique_name("task"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    index, address = function.args
    arguments = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, arguments_pointer)))
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [index, *arguments])
    builder.ret(builder.zext(status.is_error, INT64))
    return function


@kernel()
def _run(team: Longs, count: int, function: int, arguments: int) -> None:
    # One task needs no team. And while another engine in this process has the team, this one works alone.
    if count == 1 or _exchange(team, _IN_USE, 1):
        failures = 0
        for index in range(count):
            failures += _call_task(function, index, arguments)
    else:
        team[_COUNT], team[_FUNCTION], team[_ARGUMENTS] = count, function, arguments
        team[_FINISHED] = team[_FAILED] = 0
        _exchange(team, _UNCLAIMED, count)
        _await(team, _FINISHED, count, _work(team), np.iinfo(np.int64).max)
        failures = team[_FAILED]
        _exchange(team, _IN_USE, 0)
    if failures:
        raise MemoryError("a CPU kernel could not allocate its scratch memory")  # a task has no other way to fail


@kernel()
def serve(team: Longs, idle_ns: int) -> None:
    """Take the team's tasks, until there has been none for `idle_ns`."""
    patience = team[SPIN_NS]
    while _await(team, _UNCLAIMED, 1, patience, idle_ns):
        patience = _work(team)


@kernel()
def _work(team: Longs) -> int:
    """Run tasks until all are claimed. Gives the nanoseconds within which the other threads should finish theirs."""
    started = _now()
    # A claimed task keeps its loop from ending, so the loop's other fields are safe to read only after a claim.
    unclaimed = _add(team, _UNCLAIMED, -1)
    while unclaimed > 0:
        if _call_task(team[_FUNCTION], team[_COUNT] - unclaimed, team[_ARGUMENTS]):
            team[_FAILED] = 1
        _add(team, _FINISHED, 1)
        unclaimed = _add(team, _UNCLAIMED, -1)
    return team[SPIN_NS] + min((_now() - started) // 4, 10 * team[SPIN_NS])


@kernel()
def _await(team: Longs, field: int, least: int, patience_ns: int, timeout_ns: int) -> bool:
    """Wait until `team[field] >= least`, yielding the core after each `patience_ns`. False on a timeout."""
    started = yielded = _now()
    while _load(team, field) < least:
        _pause()
        now = _now()
        if now - started > timeout_ns:
            return False
        if now - yielded > patience_ns:
            _yield_core()
            yielded, patience_ns = _now(), team[SPIN_NS]
    return True


def _field(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


@intrinsic
def _load(typing_context: Any, team: Any, field: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_field(context, builder, signature, args), "acquire", 8)

    return types.int64(team, types.int64), codegen


def _atomic(operation: str) -> Any:
    """An intrinsic `(team, field, value)` that updates a field, and gives what it held."""

    @intrinsic
    def update(typing_context: Any, team: Any, field: Any, value: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, _field(context, builder, signature, args), args[2], "acq_rel")

        return types.int64(team, types.int64, types.int64), codegen

    return update


_add, _exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def _call_task(typing_context: Any, function: Any, index: Any, arguments: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _TASK.as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), codegen


@intrinsic
def _now(typing_context: Any) -> Any:
    """Monotonic time in nanoseconds."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(INT64, 2))
        call(builder, "clock_gettime", INT32, INT32(_CLOCK), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, INT64(10**9)), nanoseconds)

    return types.int64(), codegen


@intrinsic
def _yield_core(typing_context: Any) -> Any:
    return types.int32(), lambda context, builder, signature, args: call(builder, "sched_yield", INT32)


@intrinsic
def _pause(typing_context: Any) -> Any:
    """Tell the processor that this is a spin, so that the core's other hyperthread gets its share."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _HAS_PAUSE:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.none(), codegen
