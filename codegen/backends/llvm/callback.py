"""A loaded program as the C function that a sampler calls from its own threads.

    int density(size_t n, const double *x, double *gradient, double *value, const void *data);
    int transform(size_t n, size_t m, const double *x, double *result, const void *data);

`x` is the program's first argument, and `data` describes the program and its other arrays. Each call runs
on the calling thread alone, and enters Python only for a host call. It claims a *seat*, which keeps a
workspace from one call to the next. If a transform's program fails, a Python function may stand in for it.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from symgraph_codegen.backends.llvm.abi import Hook, Status
from symgraph_codegen.backends.llvm.builder import (
    FALSE,
    NULL,
    POINTER,
    VOID,
    Builder,
    Module,
    Value,
    constant,
)
from symgraph_codegen.backends.llvm.wrapper import Wrapper
from symgraph_codegen.dtypes import FLOAT64, INT8, INT32, INT64
from symgraph_codegen.ir.sizing import given_sizes
from symgraph_codegen.ir.stages import Signature

_SEAT_BITS, _ALIGNMENT = 8, 64


class Code(IntEnum):
    """What a callback returns. To nutpie, a positive code is a divergence."""

    SUCCESS = 0
    FAILED = 1  # a check failed, or a host call raised
    GRADIENT_NOT_FINITE = 3
    VALUE_NOT_FINITE = 4
    NO_MEMORY = -2


class _Data(IntEnum):
    """The words of `data`."""

    PROGRAM, SIZES, ARGUMENTS, STATE, SEATS, HOST_CALL, FALLBACK = range(7)  # addresses
    ARGUMENT_COUNT, REPORT_COUNT, WORKSPACE_BYTES, SEAT_WORDS, BLOCK_COUNT = range(7, 12)


class _Block(IntEnum):
    """A seat is a word that says whether it is taken, and then these words for each block of memory."""

    ALLOCATED, ALIGNED, BYTES = range(3)


_SEAT = len(Hook)  # the word after a call's hooks


def define_callbacks(module: Module) -> None:
    for define in (_define_hooks, _define_reserve, _define_run, _define_density, _define_transform):
        define(module)
    b = module.function("callback.release", VOID, data=POINTER)
    (data,) = b.parameters
    with b.loop(0, 1 << _SEAT_BITS) as seat, b.loop(0, b.item(data, _Data.BLOCK_COUNT)) as block:
        b.call("free", VOID, b.load(_block(b, _seat(b, data, seat.counter), block.counter), POINTER))
    b.ret()


def _seat(b: Builder, data: Value, number: Value) -> Value:
    return b.element(b.pointer_at(data, _Data.SEATS), b.mul(number, b.item(data, _Data.SEAT_WORDS)))


def _block(b: Builder, seat: Value, number: Value) -> Value:
    return b.element(seat, b.add(b.mul(number, len(_Block)), 1))


def _define_hooks(module: Module) -> None:
    b = module.function("serial_for", VOID, hooks=POINTER, kernel=POINTER, frame=POINTER, chunks=INT64)
    _, kernel, frame, chunks = b.parameters
    with b.loop(0, chunks) as chunk:
        b.call(kernel, VOID, frame, chunk.counter, 0)
    b.ret()
    module.function("never_cancel", INT64).ret(0)


def _define_reserve(module: Module) -> None:
    b = module.function("reserve", POINTER, hooks=POINTER, number=INT64, nbytes=INT64, keep=INT64)
    hooks, number, nbytes, keep = b.parameters
    block = _block(b, b.pointer_at(hooks, _SEAT), number)
    old, old_bytes = b.pointer_at(block, _Block.ALIGNED), b.item(block, _Block.BYTES)
    b.return_if(b.all(b.compare(old, "ne", NULL), b.compare(old_bytes, "sge", nbytes)), old)
    allocated = b.call("malloc", POINTER, b.add(nbytes, _ALIGNMENT))
    b.return_if(b.compare(allocated, "eq", NULL), NULL)
    padding = b.op("and", b.sub(0, b.convert("ptrtoint", allocated, INT64)), _ALIGNMENT - 1)
    aligned = b.element(allocated, padding, INT8)
    b.call(
        "llvm.memcpy.p0.p0.i64", VOID, aligned, old, b.select(b.compare(keep, "ne", 0), old_bytes, 0), FALSE
    )
    b.call("free", VOID, b.pointer_at(block, _Block.ALLOCATED))
    for word, value in zip(_Block, (allocated, aligned, nbytes), strict=True):
        b.set_item(block, word, value)
    b.ret(aligned)


def _code(code: Code) -> Value:
    return constant(code, INT32)


def _define_run(module: Module) -> None:
    b = module.function("run", INT32, data=POINTER, x=POINTER, outputs=POINTER)
    data, x, outputs = b.parameters
    hooks, report, count = (
        b.alloca(_SEAT + 1),
        b.alloca(b.item(data, _Data.REPORT_COUNT)),
        b.item(data, _Data.ARGUMENT_COUNT),
    )
    arguments = b.alloca(count)
    b.call(
        "llvm.memcpy.p0.p0.i64", VOID, arguments, b.pointer_at(data, _Data.ARGUMENTS), b.mul(count, 8), FALSE
    )
    b.store(arguments, x)
    # The search starts at a hash of the stack's address, so a thread nearly always gets its last seat again.
    stack = b.op("lshr", b.convert("ptrtoint", hooks, INT64), 18)
    first = b.op("lshr", b.mul(stack, 0x9E3779B97F4A7C15), 64 - _SEAT_BITS)
    with b.loop(first, 1 << 62) as attempt:
        seat = _seat(b, data, b.op("and", attempt.counter, (1 << _SEAT_BITS) - 1))
        attempt.stop = b.compare(b.atomic("xchg", seat, 1), "eq", 0)
        b.set_item(hooks, _SEAT, seat)
    for hook, name in {
        Hook.PARALLEL_FOR: "serial_for",
        Hook.POLL: "never_cancel",
        Hook.RESERVE: "reserve",
    }.items():
        b.set_item(hooks, hook, module.address_of(name))
    b.set_item(hooks, Hook.HOST_CALL, b.pointer_at(data, _Data.HOST_CALL))

    def leave(code: Value) -> None:
        b.atomic("xchg", b.pointer_at(hooks, _SEAT), 0)
        b.ret(code)

    workspace = b.call("reserve", POINTER, hooks, 0, b.item(data, _Data.WORKSPACE_BYTES), 0)
    with b.when(b.compare(workspace, "eq", NULL), returns=True):
        leave(_code(Code.NO_MEMORY))
    program, sizes, state = (b.pointer_at(data, word) for word in (_Data.PROGRAM, _Data.SIZES, _Data.STATE))
    status = b.call(program, INT64, sizes, arguments, outputs, state, workspace, hooks, report)
    failure = b.select(b.compare(status, "eq", Status.NO_MEMORY), _code(Code.NO_MEMORY), Code.FAILED)
    leave(b.select(b.compare(status, "eq", Status.SUCCESS), _code(Code.SUCCESS), failure))


def _run(b: Builder, data: Value, x: Value, *results: Value) -> Value:
    outputs = b.alloca(len(results))
    for position, result in enumerate(results):
        b.set_item(outputs, position, result)
    return b.call("run", INT32, data, x, outputs)


def _is_not_finite(b: Builder, x: Value) -> Value:
    return b.compare(b.intrinsic("fabs", x), "ueq", constant(np.inf, FLOAT64))


def _define_density(module: Module) -> None:
    pointers = dict.fromkeys(["x", "gradient", "value", "data"], POINTER)
    b = module.function("callback.density", INT32, n=INT64, **pointers)
    n, x, gradient, value, data = b.parameters
    code, lanes = _run(b, data, x, value, gradient), module.target.vector_bytes // 8
    b.return_if(b.compare(code, "ne", Code.SUCCESS), code)
    with b.loop(0, n, lanes) as each:
        inside = b.first_lanes(b.sub(n, each.counter), lanes)
        slopes = b.load(b.element(gradient, each.counter), FLOAT64, lanes, inside)
        b.return_if(b.any(_is_not_finite(b, slopes)), _code(Code.GRADIENT_NOT_FINITE))
    b.ret(b.select(_is_not_finite(b, b.load(value, FLOAT64)), _code(Code.VALUE_NOT_FINITE), Code.SUCCESS))


def _define_transform(module: Module) -> None:
    b = module.function(
        "callback.transform", INT32, n=INT64, m=INT64, x=POINTER, result=POINTER, data=POINTER
    )
    n, m, x, result, data = b.parameters
    code, fallback = _run(b, data, x, result), b.pointer_at(data, _Data.FALLBACK)
    b.return_if(b.compare(code, "ne", Code.FAILED), code)
    b.return_if(b.compare(fallback, "eq", NULL), code)
    b.ret(b.call(fallback, INT32, n, m, x, result))


class Callback:
    """`address` is the C function, and `data` its last argument. Both are valid while this object lives."""

    def __init__(
        self,
        routine: Callable[[str], int],
        name: str,
        wrapper: Wrapper,
        signature: Signature,
        arguments: Sequence[Any],
    ) -> None:
        """`arguments` are arrays that the program fits, and it must know its outputs' shapes from theirs."""
        linked, state = wrapper.linked, [x.array for x in wrapper.bindings.storages]
        if not all(linked.is_sized):
            raise ValueError("the shapes of a callback's results must be known before it runs")
        arrays, given = [*arguments, *state], given_sizes(signature)
        sizes = np.ones(linked.size_count, np.int64)  # the first is the number of threads
        sizes[1 : 1 + len(given)] = [
            arrays[k] if axis is None else arrays[k].shape[axis] for k, axis, _ in given
        ]
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(linked.library["compute_sizes"])(sizes.ctypes.data)
        host_call = _host_call_hook(wrapper)
        pointers = np.array([x.ctypes.data for x in arrays], np.uintp)
        blocks = max(linked.blocks, 1)
        seats = np.zeros((1 << _SEAT_BITS, 16 + blocks * len(_Block)), np.int64)  # padded to part cache lines
        words = {
            _Data.PROGRAM: linked.library["program"],
            _Data.SIZES: sizes.ctypes.data,
            _Data.ARGUMENTS: pointers.ctypes.data,
            _Data.STATE: pointers.ctypes.data + 8 * len(arguments),
            _Data.SEATS: seats.ctypes.data,
            _Data.HOST_CALL: ctypes.cast(host_call, ctypes.c_void_p).value,
            _Data.FALLBACK: 0,
            _Data.ARGUMENT_COUNT: len(arguments),
            _Data.REPORT_COUNT: 1 + len(linked.bound),
            _Data.WORKSPACE_BYTES: sizes[-1],
            _Data.SEAT_WORDS: seats.shape[1],
            _Data.BLOCK_COUNT: blocks,
        }
        self._words = data = np.array([words[word] for word in _Data], np.int64)
        self.address, self.data = routine(name), int(data.ctypes.data)
        self._kept = wrapper, arrays, sizes, pointers, host_call
        release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine("callback.release"))
        weakref.finalize(self, lambda data, seats: release(data.ctypes.data), data, seats).atexit = False

    def fall_back_on(self, fallback: Callable[[Any], Any]) -> None:
        """Wherever a transform's program fails, its result is `fallback(x)`."""
        self._fallback = _fallback_hook(fallback)
        self._words[_Data.FALLBACK] = ctypes.cast(self._fallback, ctypes.c_void_p).value or 0


def _fallback_hook(fallback: Callable[[Any], Any]) -> Any:
    def hook(n: int, m: int, x: Any, result: Any) -> int:
        try:
            np.ctypeslib.as_array(result, [m])[:] = fallback(np.ctypeslib.as_array(x, [n]).copy())
        except BaseException:  # ctypes would print it, and report success
            return Code.FAILED
        return Code.SUCCESS

    vector = ctypes.POINTER(ctypes.c_double)
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, vector, vector)(hook)


def _host_call_hook(wrapper: Wrapper) -> Any:
    def hook(hooks: int, number: int, arrays: int) -> bool:
        try:
            wrapper.host_call(number, arrays)
        except BaseException:  # ctypes would print it, and report success
            return True
        return False

    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(hook)
