"""The native side of the thread pool, which the CPython wrapper gives to programs as `parallel_for`.

A job is one word, the ticket: how many threads may work, and the range of chunks that nobody has taken.
The caller takes chunks from the front and workers from the back, so each tends to revisit its own rows,
and a worker that is asleep or descheduled holds up the job only if it has already taken a chunk.
"""

from symgraph_codegen.backends.llvm import float_mode, system
from symgraph_codegen.backends.llvm.abi import Hook, call_hook
from symgraph_codegen.backends.llvm.builder import (
    POINTER,
    VOID,
    Builder,
    Module,
    Value,
    constant,
)
from symgraph_codegen.dtypes import INT32, INT64

# Words of the pool's state. Those that different threads write are a cache line apart, which is 128 bytes
# on Apple's processors.
TICKET, FUNCTION, FRAME, FLOAT_MODE = range(4)
FINISHED, IN_USE, THREADS, NAP_LOCK, WORKERS = 16, 32, 48, 49, 64
LOCK, WORKER_WORDS = 1, 16  # a worker's first word says whether it is asleep

_SPINS_BEFORE_SLEEP = 1 << 14  # about half a millisecond: longer than the gap between two training steps
_SPINS_BETWEEN_YIELDS = 1 << 9
_NAP_MICROSECONDS = 50
_WORK_OF_A_NAP, _WORK_OF_A_YIELD = 1 << 21, 1 << 14  # what `poll` is told of the time that each takes


def thread_count(b: Builder) -> Value:
    return b.load(_word(b, THREADS))


def define_pool_routines(module: Module) -> None:
    for define in (_define_take_chunks, _define_parallel_for, _define_worker):
        define(module)


def _word(b: Builder, position: Value | int) -> Value:
    return b.element(b.module.address_of("pool_state"), position)


def _pause(b: Builder) -> None:
    if b.target.is_x86:
        b.call("llvm.x86.sse2.pause", VOID)
    else:  # Arm's `yield` takes no time, so a count of spins would not measure a wait. A full barrier does.
        b.call("llvm.aarch64.isb", VOID, constant(15, INT32))


def _nap(b: Builder) -> int:
    """Free this core for a moment, and give the work that would take as long."""
    if b.target.is_windows:  # where the shortest sleep may last until the timer's next tick, in 15.6 ms
        system.yield_core(b)
        return _WORK_OF_A_YIELD
    lock = b.load(_word(b, NAP_LOCK), POINTER)
    b.call("PyThread_acquire_lock_timed", INT32, lock, _NAP_MICROSECONDS, constant(0, INT32))
    return _WORK_OF_A_NAP


def _decode(b: Builder, ticket: Value, worker: Value) -> tuple[Value, Value, Value]:
    """The first free chunk, the end of the free chunks, and whether this worker may take one."""
    first, end = b.op("and", ticket, 0xFFFF), b.op("and", b.op("lshr", ticket, 16), 0xFFFF)
    return first, end, b.all(b.compare(first, "slt", end), b.compare(worker, "slt", b.op("lshr", ticket, 32)))


def _define_take_chunks(module: Module) -> None:
    """Run chunks until none is left, and give their number. `ticket` is the value that was last seen.

    A word that another core has touched can take a quarter of a microsecond to fetch. So the ticket is not
    read before it is exchanged, and a worker reports all of its chunks at once.
    """
    b = module.function("take_chunks", INT64, worker=INT64, ticket=INT64)
    worker, seen = b.parameters
    scratch, is_caller = float_mode.scratch_word(b), b.compare(worker, "eq", 0)
    with b.loop(0, 1 << 62, carried=[seen, constant(0)]) as attempt:
        ticket, count = attempt.carried
        first, end, available = _decode(b, ticket, worker)
        b.return_if(b.negate(available), count)
        rest = b.add(ticket, b.select(is_caller, 1, -(1 << 16)))
        exchange = b.emit(f"cmpxchg {_word(b, TICKET)}, {ticket}, {rest} seq_cst seq_cst", INT64)
        found = b.emit(f"extractvalue {{i64, i1}} {exchange.ref}, 0", INT64)
        # The job cannot end before our chunks are reported, so only now is it safe to read.
        with b.when(is_taken := b.compare(found, "eq", ticket)):
            with b.when(b.negate(is_caller)):
                float_mode.set_mode(b, scratch, b.load(_word(b, FLOAT_MODE)))
            chunk = b.select(is_caller, first, b.sub(end, 1))
            b.call(b.load(_word(b, FUNCTION), POINTER), VOID, b.load(_word(b, FRAME), POINTER), chunk, worker)
        attempt.carried = [b.select(is_taken, rest, found), b.add(count, b.select(is_taken, 1, 0))]
    b.ret(attempt.carried[1])


def _define_parallel_for(module: Module) -> None:
    parameters = dict.fromkeys(["hooks", "kernel", "frame"], POINTER)
    b = module.function("parallel_for_hook", VOID, **parameters, chunks=INT64, threads=INT64, may_poll=INT64)
    hooks, kernel, words, chunks, threads, may_poll = b.parameters
    scratch = float_mode.scratch_word(b)
    threads = b.min(threads, chunks)
    alone, claim, together = b.label("alone"), b.label("claim"), b.label("together")
    b.branch(b.compare(threads, "sle", 1), alone, claim)
    b.begin(claim)
    b.branch(b.compare(b.atomic("xchg", _word(b, IN_USE), 1), "ne", 0), alone, together)
    b.begin(alone)
    with b.loop(0, chunks) as chunk:
        b.call(kernel, VOID, words, chunk.counter, 0)
    b.ret()

    b.begin(together)
    job = {FUNCTION: kernel, FRAME: words, FLOAT_MODE: float_mode.get_mode(b, scratch), FINISHED: constant(0)}
    for position, value in job.items():
        b.store(_word(b, position), value)
    ticket = b.add(b.op("or", b.op("shl", threads, 32), b.op("shl", chunks, 16)), 1)  # chunk 0 is ours
    b.atomic("xchg", _word(b, TICKET), ticket)
    with b.loop(1, threads) as worker:
        state = _word(b, b.add(b.mul(worker.counter, WORKER_WORDS), WORKERS))
        with (
            b.when(b.compare(b.atomic_load(state), "ne", 0)),
            b.when(b.compare(b.atomic("xchg", state, 0), "ne", 0)),
        ):
            b.call("PyThread_release_lock", VOID, b.item(state, LOCK, POINTER))
    b.call(kernel, VOID, words, 0, 0)
    with_workers = b.sub(b.sub(chunks, 1), b.call("take_chunks", INT64, 0, ticket))
    with b.loop(0, 1 << 62) as attempt:
        with b.when(b.compare(b.atomic_load(_word(b, FINISHED)), "eq", with_workers), returns=True):
            b.atomic("xchg", _word(b, IN_USE), 0)
            b.ret()
        _pause(b)
        # A long wait means a long chunk or a descheduled worker.
        with b.when(b.compare(attempt.counter, "sgt", _SPINS_BEFORE_SLEEP)):
            work = _nap(b)
            with b.when(b.compare(may_poll, "ne", 0)):
                call_hook(b, hooks, Hook.POLL, INT64, 0, work)
    b.ret()


def _define_worker(module: Module) -> None:
    b = module.function("pool_worker", VOID, worker=INT64)
    (worker,) = b.parameters
    state = _word(b, b.add(b.mul(worker, WORKER_WORDS), WORKERS))
    with b.loop(0, 1 << 62, carried=[constant(0)]) as turn:
        _pause(b)
        # On a crowded machine the caller may share our core, and be waiting for it.
        with b.when(b.compare(b.op("urem", b.add(turn.carried[0], 1), _SPINS_BETWEEN_YIELDS), "eq", 0)):
            system.yield_core(b)
        count = b.call("take_chunks", INT64, worker, b.atomic_load(_word(b, TICKET)))
        with b.when(has_worked := b.compare(count, "ne", 0)):
            b.atomic("add", _word(b, FINISHED), count)
        idle = b.select(has_worked, 0, b.add(turn.carried[0], 1))
        tired = b.compare(idle, "sgt", _SPINS_BEFORE_SLEEP)
        with b.when(tired):
            b.atomic("xchg", state, 1)
            # A job may have arrived just before the flag was set. Whoever clears it releases the lock.
            has_work = _decode(b, b.atomic_load(_word(b, TICKET)), worker)[2]
            with b.when(has_work), b.when(b.compare(b.atomic("xchg", state, 0), "ne", 0)):
                b.call("PyThread_release_lock", VOID, b.item(state, LOCK, POINTER))
            b.call("PyThread_acquire_lock", INT32, b.item(state, LOCK, POINTER), constant(1, INT32))
        turn.carried = [b.select(tired, 0, idle)]
    b.ret()
