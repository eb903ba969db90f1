"""The native half of the CPython wrapper: the function that Python calls, and the hooks that it provides.

`entry` checks the arrays, allocates the outputs, takes a workspace and calls the program through the C ABI.
One copy serves every program, since a description tells it what each one takes. Whatever is rare, it leaves
to a method of its `self`, the `Wrapper` in `wrapper.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from symgraph_codegen.backends.llvm import cpython, float_mode, pool
from symgraph_codegen.backends.llvm.abi import Hook, Status
from symgraph_codegen.backends.llvm.builder import (
    FALSE,
    NULL,
    POINTER,
    TRUE,
    VOID,
    Builder,
    Module,
    Value,
    constant,
)
from symgraph_codegen.backends.llvm.wrapper import Dispatcher, Header, InputRow, OutputRow, Wrapper
from symgraph_codegen.dtypes import BOOL, INT8, INT16, INT32, INT64, DType
from symgraph_codegen.runtime.memory import Workspace

_WORK_WORTH_THE_GIL = 1 << 20
_WORK_BETWEEN_POLLS = 1 << 29
# The words of a call's state, which follow its table of hooks.
_WRAPPER, _OUTPUTS, _WORKSPACE, _FLOAT_MODE, _WORK_SINCE_POLL, _CANCELLED, _CALL_WORDS = range(len(Hook), 12)


def define_entry(module: Module) -> None:
    pool.define_pool_routines(module)
    for define in (_define_poll, _define_host_call, _define_reserve, _define_allocate):
        define(module)
    for function in module.functions.values():
        function.is_cold = True  # the pool and the hooks spend their time in atomic operations and in Python
    for define in (_define_overlaps, _define_run, _define_entry, _define_dispatch):
        define(module)


def _field(b: Builder, python_object: Value, offset: int, dtype: DType = POINTER) -> Value:
    value = b.load(b.element(python_object, offset, INT8), dtype)
    return b.convert("zext", value, INT64) if dtype in (INT8, INT32) else value


def _list_items(b: Builder, python_list: Value) -> Value:
    return _field(b, python_list, cpython.LIST_ITEMS)


def _description(b: Builder, wrapper: Value) -> Value:
    return _field(b, _field(b, wrapper, cpython.slot_offset(Wrapper, "description")), cpython.ARRAY_DATA)


def _is_set(b: Builder, words: Value, position: int) -> Value:
    return b.compare(b.item(words, position), "ne", 0)


def _is_null(b: Builder, pointer: Value) -> Value:
    return b.compare(pointer, "eq", NULL)


def _owned(b: Builder, python_object: Value) -> Value:
    b.call("Py_IncRef", VOID, python_object)
    return python_object


def _call_method(b: Builder, python_object: Value, name: str, *words: Value) -> Value:
    """Call a method on integers and addresses, and drop its result. True if it raised."""
    b.module.declarations["PyObject_CallMethod"] = "declare ptr @PyObject_CallMethod(ptr, ptr, ptr, ...)"
    listed = ", ".join(
        map(str, [python_object, b.module.text(name), b.module.text("L" * len(words)), *words])
    )
    result = b.emit(f"call ptr (ptr, ptr, ptr, ...) @PyObject_CallMethod({listed})", POINTER)
    b.call("Py_DecRef", VOID, result)
    return _is_null(b, result)


def _define_entry(module: Module) -> None:
    """It returns the outputs, or None if the program does not fit the call."""
    b = module.function("entry", POINTER, wrapper=POINTER, arguments=POINTER, argument_count=INT64)
    wrapper, arguments, argument_count = b.parameters
    header = _description(b, wrapper)
    state_count = b.item(header, Header.STATE_COUNT)
    count = b.add(argument_count, state_count)
    fits, declined = b.label("fits"), b.label("declined")

    def decline_unless(condition: Value) -> None:
        b.branch(condition, following := b.label("next"), declined)
        b.begin(following)

    decline_unless(b.compare(argument_count, "eq", b.item(header, Header.ARGUMENT_COUNT)))
    with b.when(b.compare(b.load(b.pointer_at(header, Header.THREADS_CHANGED), INT8), "ne", 0)):
        b.return_if(_call_method(b, wrapper, "resize_pool"), NULL)
    data = b.alloca(b.add(count, b.item(header, Header.OUTPUT_COUNT)))
    ends, held, sizes = (b.alloca(x) for x in (count, state_count, b.item(header, Header.SIZE_COUNT)))
    b.store(sizes, pool.thread_count(b))
    first_row = b.element(header, len(Header))
    with b.loop(0, count, carried=[first_row, b.element(sizes, 1), FALSE]) as each:
        row, given, may_overlap = each.carried
        position, is_argument = each.counter, b.compare(each.counter, "slt", argument_count)
        source = b.select(is_argument, b.element(arguments, position), b.pointer_at(row, InputRow.ARRAY_SLOT))
        array = b.load(source, POINTER)
        with b.when(b.negate(is_argument)):
            b.set_item(held, b.sub(position, argument_count), array)
        decline_unless(b.compare(_field(b, array, cpython.TYPE), "eq", module.address_of("ndarray_type")))
        decline_unless(_has_type(b, array, row))
        rank, start = b.item(row, InputRow.RANK), _field(b, array, cpython.ARRAY_DATA)
        with b.loop(0, rank, carried=[b.item(row, InputRow.ITEMSIZE), given]) as axis:
            nbytes, given = axis.carried
            length = b.item(_field(b, array, cpython.ARRAY_DIMS), axis.counter)
            wanted = b.item(row, b.add(axis.counter, len(InputRow)))
            is_symbolic = b.compare(wanted, "slt", 0)
            decline_unless(b.op("or", is_symbolic, b.compare(length, "eq", wanted)))
            b.store(given, length)  # for a literal axis, whatever comes next overwrites this
            axis.carried = [b.mul(nbytes, length), b.element(given, b.convert("zext", is_symbolic, INT64))]
        nbytes, given = axis.carried
        b.set_item(data, position, start)
        b.set_item(ends, position, b.element(start, nbytes, INT8))
        with b.when(_is_set(b, row, InputRow.GIVES_SIZE)):
            _copy_integer(b, row, start, given)
        each.carried = [
            _following(b, row),
            b.element(given, b.item(row, InputRow.GIVES_SIZE)),
            b.op("or", may_overlap, _is_written_and_lent(b, row)),
        ]
    with b.when(each.carried[2]):
        decline_unless(b.negate(b.call("overlaps", BOOL, first_row, data, ends, count)))
    is_sized = b.compare(b.call(b.pointer_at(header, Header.COMPUTE_SIZES), INT64, sizes), "ne", 0)
    b.branch(is_sized, fits, declined)
    b.begin(declined)
    b.ret(_owned(b, module.address_of("python_none")))
    b.begin(fits)
    # From here on, Python can run at any allocation or hook, and may call `set_value`.
    with b.loop(0, state_count) as kept:
        _owned(b, b.pointer_at(held, kept.counter))
    result = b.call("run_program", POINTER, wrapper, header, data, sizes, each.carried[1])
    with b.loop(0, state_count) as kept:
        b.call("Py_DecRef", VOID, b.pointer_at(held, kept.counter))
    b.ret(result)


def _define_dispatch(module: Module) -> None:
    """The entry of several variants, whose `self` is a `Dispatcher`. It runs the first that fits."""
    b = module.function("dispatch", POINTER, dispatcher=POINTER, arguments=POINTER, count=INT64)
    (dispatcher, arguments, count), none = b.parameters, module.address_of("python_none")
    wrappers = _field(b, dispatcher, cpython.slot_offset(Dispatcher, "wrappers"))
    with b.loop(0, b.call("PyList_Size", INT64, wrappers)) as each:
        result = b.call(
            "entry", POINTER, b.pointer_at(_list_items(b, wrappers), each.counter), arguments, count
        )
        b.return_if(b.compare(result, "ne", none), result)
        b.call("Py_DecRef", VOID, none)
    b.ret(_owned(b, none))


def _following(b: Builder, row: Value) -> Value:
    return b.element(row, b.add(b.item(row, InputRow.RANK), len(InputRow)))


def _has_type(b: Builder, array: Value, row: Value) -> Value:
    dtype, flags = _field(b, array, cpython.ARRAY_DTYPE), b.item(row, InputRow.FLAGS)
    return b.all(
        b.compare(_field(b, array, cpython.ARRAY_RANK, INT32), "eq", b.item(row, InputRow.RANK)),
        b.compare(b.op("and", _field(b, array, cpython.ARRAY_FLAGS, INT32), flags), "eq", flags),
        b.compare(_field(b, dtype, cpython.DTYPE_KIND, INT8), "eq", b.item(row, InputRow.KIND)),
        b.compare(_field(b, dtype, cpython.DTYPE_ITEMSIZE, INT64), "eq", b.item(row, InputRow.ITEMSIZE)),
        b.compare(_field(b, dtype, cpython.DTYPE_BYTE_ORDER, INT8), "ne", ord(">")),
    )


def _is_written_and_lent(b: Builder, row: Value) -> Value:
    is_lent = b.load(b.pointer_at(row, InputRow.LENT_SLOT), POINTER)
    return b.compare(is_lent, "eq", b.module.address_of("python_true"))


def _copy_integer(b: Builder, row: Value, source: Value, target: Value) -> None:
    itemsize, is_signed = (
        b.item(row, InputRow.ITEMSIZE),
        b.compare(b.item(row, InputRow.KIND), "eq", ord("i")),
    )
    for dtype in (INT8, INT16, INT32, INT64):
        with b.when(b.compare(itemsize, "eq", dtype.itemsize)):
            value = b.load(source, dtype)
            if dtype != INT64:
                value = b.select(is_signed, b.convert("sext", value, INT64), b.convert("zext", value, INT64))
            b.store(target, value)


def _define_overlaps(module: Module) -> None:
    """Whether a lent array that the program will write shares memory with another array of the call."""
    b = module.function("overlaps", BOOL, rows=POINTER, starts=POINTER, ends=POINTER, count=INT64)
    rows, starts, ends, count = b.parameters
    with b.loop(0, count, carried=[rows]) as one:
        with b.when(_is_written_and_lent(b, one.carried[0])), b.loop(0, count) as other:
            start = b.max(b.item(starts, one.counter), b.item(starts, other.counter))
            end = b.min(b.item(ends, one.counter), b.item(ends, other.counter))
            b.return_if(
                b.all(b.compare(start, "slt", end), b.compare(one.counter, "ne", other.counter)), TRUE
            )
        one.carried = [_following(b, one.carried[0])]
    b.ret(FALSE)


def _output_row(b: Builder, header: Value, number: Value) -> Value:
    return b.element(b.pointer_at(header, Header.OUTPUT_ROWS), b.mul(number, len(OutputRow)))


def _new_array(b: Builder, row: Value, shape: Value) -> Value:
    rank, number = (
        b.convert("trunc", b.item(row, x), INT32) for x in (OutputRow.RANK, OutputRow.TYPE_NUMBER)
    )
    array_type, zero = b.module.address_of("ndarray_type"), constant(0, INT32)
    return b.call("PyArray_New", POINTER, array_type, rank, shape, number, NULL, NULL, zero, zero, NULL)


def _define_run(module: Module) -> None:
    """`data` has the supplied arrays' addresses, and room for the outputs'. `derived` points into `sizes`."""
    b = module.function(
        "run_program", POINTER, **dict.fromkeys(["wrapper", "header", "data", "sizes", "derived"], POINTER)
    )
    wrapper, header, data, sizes, derived = b.parameters
    call, scratch = b.alloca(_CALL_WORDS), float_mode.scratch_word(b)
    memory, thread_state, error = b.alloca(1), b.alloca(1), b.alloca(3)
    report, none = b.alloca(b.item(header, Header.REPORT_COUNT)), module.address_of("python_none")
    state = b.element(data, b.item(header, Header.ARGUMENT_COUNT))
    output_data, count = (
        b.element(state, b.item(header, Header.STATE_COUNT)),
        b.item(header, Header.OUTPUT_COUNT),
    )
    outputs, failed = b.call("PyList_New", POINTER, count), b.label("failed")

    def fail_if(condition: Value) -> None:
        b.branch(condition, failed, following := b.label("next"))
        b.begin(following)

    fail_if(_is_null(b, outputs))
    with b.loop(0, count, carried=[b.element(derived, 1)]) as output:
        row, (shape,) = _output_row(b, header, output.counter), output.carried
        is_sized = _is_set(b, row, OutputRow.IS_SIZED)
        with b.when(is_sized):
            fail_if(_is_null(b, array := _new_array(b, row, shape)))
            b.set_item(_list_items(b, outputs), output.counter, array)
            b.set_item(output_data, output.counter, _field(b, array, cpython.ARRAY_DATA))
        with b.when(b.negate(is_sized)):
            b.set_item(_list_items(b, outputs), output.counter, _owned(b, none))
        output.carried = [b.element(shape, b.item(row, OutputRow.SHAPE_WORDS))]
    for hook in Hook:
        b.set_item(call, hook, module.address_of(f"{hook.name.lower()}_hook"))
    words = {_WRAPPER: wrapper, _OUTPUTS: outputs, _FLOAT_MODE: float_mode.get_mode(b, scratch)}
    for word in range(len(Hook), _CALL_WORDS):
        b.set_item(call, word, words.get(word, 0))

    spare, needs_workspace = (
        b.pointer_at(header, Header.SPARE_SLOT),
        _is_set(b, header, Header.NEEDS_WORKSPACE),
    )
    b.store(memory, NULL)
    with b.when(needs_workspace):
        with b.loop(0, 1 << 62) as attempt:  # another thread may take the new one before Python returns
            attempt.stop = b.compare(b.load(spare, POINTER), "ne", none)
            with b.when(b.negate(attempt.stop)):
                fail_if(_call_method(b, wrapper, "make_workspace"))
        b.set_item(call, _WORKSPACE, workspace := b.load(spare, POINTER))
        b.store(spare, _owned(b, none))
        nbytes = b.item(sizes, b.sub(b.item(header, Header.SIZE_COUNT), 1))
        b.store(memory, block := b.call("reserve_hook", POINTER, call, 0, nbytes, 0))
        with b.when(_is_null(b, block), returns=True):
            b.call("Py_DecRef", VOID, workspace)
            b.jump(failed)
    workspace_memory, checks_memory = b.load(memory, POINTER), _is_set(b, header, Header.CHECKS_MEMORY)
    with b.when(checks_memory):
        raised = _call_method(b, wrapper, "enter_guard_pages", call, sizes, data, workspace_memory)
        with b.when(raised, returns=True):
            b.call("Py_DecRef", VOID, b.pointer_at(call, _WORKSPACE))
            b.jump(failed)

    releases = b.compare(b.load(derived), "ugt", _WORK_WORTH_THE_GIL)
    with b.when(releases):
        b.store(thread_state, b.call("PyEval_SaveThread", POINTER))
    program = b.pointer_at(header, Header.PROGRAM)
    status = b.call(program, INT64, sizes, data, output_data, state, workspace_memory, call, report)
    with b.when(releases):
        b.call("PyEval_RestoreThread", VOID, b.load(thread_state, POINTER))

    with b.when(needs_workspace):
        _replace(b, spare, b.pointer_at(call, _WORKSPACE))
    with b.when(checks_memory):
        parts = [b.element(error, word) for word in range(3)]
        b.call("PyErr_Fetch", VOID, *parts)  # Python must not run while an exception is pending
        fail_if(_call_method(b, wrapper, "leave_guard_pages", call))
        b.call("PyErr_Restore", VOID, *(b.load(part, POINTER) for part in parts))
    with b.when(b.compare(status, "ne", Status.SUCCESS), returns=True):
        with b.when(_is_null(b, b.call("PyErr_Occurred", POINTER))):
            _call_method(b, wrapper, "raise_for", status, sizes, report)
        b.jump(failed)
    _return_outputs(b, header, outputs, count)
    b.begin(failed)
    b.call("Py_DecRef", VOID, outputs)
    b.ret(NULL)


def _replace(b: Builder, slot: Value, owned: Value) -> None:
    old = b.load(slot, POINTER)
    b.store(slot, owned)
    b.call("Py_DecRef", VOID, old)


def _return_outputs(b: Builder, header: Value, outputs: Value, count: Value) -> None:
    """The last outputs are not returned, but replace the arrays of shared variables whose shapes change."""
    items, returned = _list_items(b, outputs), b.item(header, Header.RETURNED_COUNT)
    with b.loop(returned, count) as resized:
        slot = b.pointer_at(_output_row(b, header, resized.counter), OutputRow.ARRAY_SLOT)
        _replace(b, slot, _owned(b, b.pointer_at(items, resized.counter)))
    with b.when(_is_set(b, header, Header.SINGLE_OUTPUT), returns=True):
        result = _owned(b, b.load(items, POINTER))
        b.call("Py_DecRef", VOID, outputs)
        b.ret(result)
    b.return_if(b.compare(returned, "eq", count), outputs)
    result = b.call("PyList_GetSlice", POINTER, outputs, 0, returned)
    b.call("Py_DecRef", VOID, outputs)
    b.ret(result)


@contextmanager
def _in_python(b: Builder, call: Value, scratch: Value) -> Iterator[None]:
    """Hold the GIL, in the float mode that Python had."""
    mode = float_mode.get_mode(b, scratch)
    float_mode.set_mode(b, scratch, b.item(call, _FLOAT_MODE))
    lock = b.call("PyGILState_Ensure", INT32)
    yield
    b.call("PyGILState_Release", VOID, lock)
    float_mode.set_mode(b, scratch, mode)


def _define_poll(module: Module) -> None:
    """Now and then the calling thread runs Python's signal handlers. One that raises cancels the call."""
    b = module.function("poll_hook", INT64, call=POINTER, worker=INT64, work=INT64)
    (call, worker, work), scratch = b.parameters, float_mode.scratch_word(b)
    cancelled, counter = b.element(call, _CANCELLED), b.element(call, _WORK_SINCE_POLL)
    b.return_if(b.compare(b.atomic_load(cancelled), "ne", 0), 1)
    b.return_if(b.compare(worker, "ne", 0), 0)
    b.store(counter, total := b.add(b.load(counter), work))
    b.return_if(b.compare(total, "ult", _WORK_BETWEEN_POLLS), 0)
    b.store(counter, 0)
    with _in_python(b, call, scratch):
        raised = b.convert("zext", b.call("PyErr_CheckSignals", INT32), INT64)
    b.atomic("xchg", cancelled, raised)
    b.ret(raised)


def _define_host_call(module: Module) -> None:
    b = module.function("host_call_hook", INT64, call=POINTER, number=INT64, arrays=POINTER)
    call, number, arrays = b.parameters
    with _in_python(b, call, float_mode.scratch_word(b)):
        raised = _call_method(b, b.pointer_at(call, _WRAPPER), "host_call", number, arrays)
    b.ret(b.convert("zext", raised, INT64))


def _define_reserve(module: Module) -> None:
    """The call owns its workspace, so it needs no GIL to use a block that is large enough."""
    b = module.function("reserve_hook", POINTER, call=POINTER, number=INT64, nbytes=INT64, keep=INT64)
    (call, number, nbytes, keep), scratch = b.parameters, float_mode.scratch_word(b)
    workspace = b.pointer_at(call, _WORKSPACE)
    blocks = _list_items(b, _field(b, workspace, cpython.slot_offset(Workspace, "blocks")))
    block = b.pointer_at(blocks, number)
    with b.when(b.compare(block, "ne", module.address_of("python_none"))):
        is_enough = b.compare(b.load(_field(b, block, cpython.ARRAY_DIMS)), "sge", nbytes)
        b.return_if(is_enough, _field(b, block, cpython.ARRAY_DATA))
    with _in_python(b, call, scratch):
        raised = _call_method(b, workspace, "reserve", number, nbytes, keep)
    b.return_if(raised, NULL)
    b.ret(_field(b, b.pointer_at(blocks, number), cpython.ARRAY_DATA))


def _define_allocate(module: Module) -> None:
    b = module.function("allocate_hook", POINTER, call=POINTER, number=INT64, shape=POINTER)
    call, number, shape = b.parameters
    with _in_python(b, call, float_mode.scratch_word(b)):
        array = _new_array(b, _output_row(b, _description(b, b.pointer_at(call, _WRAPPER)), number), shape)
        _replace(b, b.element(_list_items(b, b.pointer_at(call, _OUTPUTS)), number), array)
    b.return_if(_is_null(b, array), NULL)
    b.ret(_field(b, array, cpython.ARRAY_DATA))
