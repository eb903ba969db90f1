"""Sorting integer keys in place, by a vectorised bitonic network.

The network's time does not depend on the data, and it needs no second array. Every comparator puts the lesser
key at the lower position, so a row of any length acts as if it were padded with the greatest key, and the
comparators that touch only padding are skipped.

A key is one word, or two words from two arrays, of which the second breaks ties. Each routine is compiled
once for the process, and its name holds all that is needed to generate it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from symgraph_codegen.backends.llvm.builder import FALSE, POINTER, VOID, Builder, Module, Value, constant
from symgraph_codegen.dtypes import INT64, DType, dtype_named
from symgraph_codegen.ir.loops import Sort

Keys: TypeAlias = tuple[Value, ...]  # a vector of keys, as one vector for each word

_SELECTED_SHARE = 8  # a row this many times longer than what is kept is filtered before it is sorted
_CONTENDERS = 64  # for each place at the front of such a row, before the filter starts


def sorter_name(sort: Sort) -> str:
    """Of `void (*first_words, [*second_words,] length, keep)`."""
    return f"sort.{sort.buffer.dtype}.{len(sort.offsets)}"


def define_sorter(module: Module, name: str) -> None:
    _, dtype, words = name.split(".")
    sorter = _Sorter(module, name, dtype_named(dtype), int(words))
    sorter.define_select()
    sorter.define_row()
    sorter.define_merge_sort()
    sorter.define_clean()


def _halving(size: int) -> Iterator[int]:
    """The layers that sort a bitonic block. A layer `mask` compares each position p with p ^ mask."""
    return (size >> n for n in range(1, size.bit_length()))


def _sorting(size: int) -> Iterator[int]:
    """The layers that sort any block. Each merge starts by comparing mirror images."""
    for n in range(1, size.bit_length()):
        yield (1 << n) - 1
        yield from _halving(1 << n - 1)


def _ordered(b: Builder, x: Keys, y: Keys) -> tuple[Keys, Keys]:
    """The lesser and the greater key in each lane."""
    if len(x) == 1:
        return (b.min(x[0], y[0]),), (b.max(x[0], y[0]),)
    wins_tie = b.all(b.compare(y[0], "eq", x[0]), b.compare(y[1], "slt", x[1]))
    swaps = b.op("or", b.compare(y[0], "slt", x[0]), wins_tie)
    low = b.min(x[0], y[0]), b.select(swaps, y[1], x[1])
    return low, (b.max(x[0], y[0]), b.select(swaps, x[1], y[1]))


def _network(b: Builder, vectors: Sequence[Keys], layers: Iterable[int]) -> list[Keys]:
    """Apply the layers to two or more vectors in registers.

    A layer shuffles the lower ends of its comparators into some vectors, and the upper ends into the others.
    The keys stay there until the next layer picks them up.
    """
    lanes = vectors[0][0].lanes
    count = len(vectors) * lanes
    places = {p: (vectors[p // lanes], p % lanes) for p in range(count)}

    def pick(positions: Sequence[int]) -> Keys:
        sources = list(dict.fromkeys(places[p][0] for p in positions))
        picks = [sources.index(places[p][0]) * lanes + places[p][1] for p in positions]
        if picks == list(range(lanes)):
            return sources[0]
        return tuple(b.shuffle(x, y, picks) for x, y in zip(sources[0], sources[-1], strict=True))

    for mask in layers:
        lower = [p for p in range(count) if p < p ^ mask]
        for start in range(0, len(lower), lanes):
            lows = lower[start : start + lanes]
            highs = [p ^ mask for p in lows]
            for positions, keys in zip((lows, highs), _ordered(b, pick(lows), pick(highs)), strict=True):
                places |= {p: (keys, lane) for lane, p in enumerate(positions)}
    return [pick(range(start, start + lanes)) for start in range(0, count, lanes)]


class _Sorter:
    """A tile is as many keys as are sorted in registers. Longer blocks are merged through memory."""

    def __init__(self, module: Module, name: str, dtype: DType, words: int) -> None:
        self.module, self.name, self.dtype, self.words = module, name, dtype, words
        self.lanes = module.target.vector_bytes // dtype.itemsize
        self.tile = 4 * self.lanes
        self.greatest = constant(dtype.highest, dtype)

    def _function(self, suffix: str, **more: DType) -> tuple[Builder, list[Value], list[Value]]:
        """A new function, its pointer to each word of the row, and its length and other parameters."""
        arrays = {f"words{n}": POINTER for n in range(self.words)}
        b = self.module.function(self.name + suffix, VOID, **arrays, length=INT64, **more)
        return b, b.parameters[: self.words], b.parameters[self.words :]

    def _load_first(self, b: Builder, row: Sequence[Value], at: Value | int, stop: Value, lanes: int) -> Keys:
        """The keys from position `at`, and the greatest key from `stop` on."""
        mask = b.first_lanes(b.max(b.sub(stop, at), 0), lanes)
        loaded = (b.load(b.element(x, at, self.dtype), self.dtype, lanes, mask) for x in row)
        return tuple(b.select(mask, x, self.greatest) for x in loaded)

    def _store_first(
        self, b: Builder, row: Sequence[Value], at: Value | int, stop: Value, keys: Keys
    ) -> None:
        mask = b.first_lanes(b.max(b.sub(stop, at), 0), keys[0].lanes)
        for pointer, word in zip(row, keys, strict=True):
            b.store(b.element(pointer, at, self.dtype), word, mask)

    def define_select(self) -> None:
        """Keys that beat the worst one kept so far collect at the front, which is sorted when it fills."""
        b, row, (length, keep) = self._function("", keep=INT64)
        filled, worst, lanes = b.alloca(1), b.alloca(1), self.lanes
        room = b.op("and", b.add(b.max(b.mul(keep, 2), self.tile // 2), lanes - 1), -lanes)
        whole = b.op("and", length, -lanes)

        def addresses(at: Value) -> list[Value]:
            return [b.element(x, at, self.dtype) for x in row]

        def sort_front(count: Value) -> None:
            b.call(f"{self.name}.row", VOID, *row, count)
            b.store(filled, keep)
            b.store(worst, b.item(row[0], b.sub(keep, 1), self.dtype))

        def collect(start: Value, stop: Value, limit: Value) -> Value:
            with b.loop(start, stop, carried=[b.load(filled)]) as each:
                (count,), key = each.carried, [b.item(x, each.counter, self.dtype) for x in row]
                self._store(b, addresses(count), tuple(key))
                each.carried = [b.add(count, b.convert("zext", b.compare(key[0], "sle", limit), INT64))]
            b.store(filled, each.carried[0])
            return each.carried[0]

        b.return_if(b.compare(keep, "slt", 1))
        with b.when(b.compare(b.max(b.mul(keep, _SELECTED_SHARE), self.tile), "sge", length), returns=True):
            b.call(f"{self.name}.row", VOID, *row, length)
            b.ret()
        # Give each place at the front the least of many keys. Few of the others then beat the worst one kept.
        stop = b.min(whole, b.mul(room, _CONTENDERS))
        with (
            b.loop(room, stop, room) as block,
            b.loop(0, b.min(room, b.sub(stop, block.counter)), lanes) as at,
        ):
            ends = addresses(at.counter), addresses(b.add(block.counter, at.counter))
            for end, winners in zip(ends, _ordered(b, *(self._load(b, x) for x in ends)), strict=True):
                self._store(b, end, winners)
        sort_front(room)
        with b.loop(room, whole, lanes) as vector:
            limit, first = b.load(worst, self.dtype), vector.counter
            (keys,) = self._load(b, addresses(first)[:1])
            with b.when(b.any(b.compare(keys, "sle", limit))):
                count = collect(first, b.add(first, lanes), limit)
                with b.when(b.compare(count, "sgt", b.sub(room, lanes))):
                    sort_front(count)
        sort_front(collect(whole, length, b.load(worst, self.dtype)))
        b.ret()

    def define_row(self) -> None:
        """Sort each tile, and then merge them."""
        b, row, (length,) = self._function(".row")
        edge = b.slot(f"[{2 * self.words * self.lanes} x i{self.dtype.bits}]", 64)

        def sort_in_registers(start: Value | int, size: int) -> None:
            lanes = min(self.lanes, size // 2)
            places = [b.add(start, first) for first in range(0, size, lanes)]
            vectors = [self._load_first(b, row, at, length, lanes) for at in places]
            for at, keys in zip(places, _network(b, vectors, _sorting(size)), strict=True):
                self._store_first(b, row, at, length, keys)

        with b.when(b.compare(length, "sle", self.tile // 2), returns=True):
            sort_in_registers(0, self.tile // 2)
            b.ret()
        with b.loop(0, length, self.tile) as tile:
            sort_in_registers(tile.counter, self.tile)
        b.return_if(b.compare(length, "sle", self.tile))
        # The merges use no masks. They find the last, partial vector in `edge`, and then one of padding.
        whole = b.op("and", length, -self.lanes)
        partial = self._addresses(b, row, length, edge, whole)
        self._store(b, partial, self._load_first(b, row, whole, length, self.lanes))
        for address in partial:
            b.store(b.element(address, self.lanes, self.dtype), b.splat(self.greatest, self.lanes))
        zeros = b.call("llvm.ctlz.i64", INT64, b.sub(length, 1), FALSE)
        b.call(f"{self.name}.merge_sort", VOID, *row, length, edge, 0, b.op("shl", 1, b.sub(64, zeros)))
        self._store_first(b, row, whole, length, self._load(b, partial))
        b.ret()

    def _addresses(
        self, b: Builder, row: Sequence[Value], length: Value, edge: Value, at: Value
    ) -> list[Value]:
        """Where the merges keep each word of the vector at this position."""
        beyond = b.sub(at, b.op("and", length, -self.lanes))
        is_inside, spare = b.compare(beyond, "slt", 0), b.element(edge, b.min(beyond, self.lanes), self.dtype)
        return [
            b.select(
                is_inside, b.element(x, at, self.dtype), b.element(spare, 2 * n * self.lanes, self.dtype)
            )
            for n, x in enumerate(row)
        ]

    def _load(self, b: Builder, addresses: Sequence[Value]) -> Keys:
        return tuple(b.load(address, self.dtype, self.lanes) for address in addresses)

    def _store(self, b: Builder, addresses: Sequence[Value], keys: Keys) -> None:
        for address, word in zip(addresses, keys, strict=True):
            b.store(address, word)

    def _apply(self, b: Builder, positions: Sequence[Value], layers: Sequence[int]) -> None:
        """Apply the layers to the vectors at these positions, as if they were one block."""
        *row, length, edge, _, _ = b.parameters
        addresses = [self._addresses(b, row, length, edge, at) for at in positions]
        vectors = _network(b, [self._load(b, x) for x in addresses], layers)
        for address, keys in zip(addresses, vectors, strict=True):
            self._store(b, address, keys)

    def _for_parts(self, b: Builder, routine: str, size: Value) -> None:
        """Call the routine on each part of the block that holds keys. Recursion keeps a part in the cache."""
        *row, length, edge, start, whole = b.parameters
        with b.loop(start, b.min(b.add(start, whole), length), size) as part:
            b.call(f"{self.name}.{routine}", VOID, *row, length, edge, part.counter, size)

    def define_merge_sort(self) -> None:
        """Sort a block of two or more sorted tiles."""
        b, _, (length, _, start, size) = self._function(".merge_sort", edge=POINTER, first=INT64, size=INT64)
        half, lanes = b.op("lshr", size, 1), self.lanes
        with b.when(b.compare(half, "sgt", self.tile)):
            self._for_parts(b, "merge_sort", half)
        middle = b.add(start, half)
        b.return_if(b.compare(middle, "sge", length))
        with b.loop(0, b.min(half, b.sub(length, middle)), lanes) as step:
            mirrored = [b.sub(b.sub(middle, lanes), step.counter), b.add(middle, step.counter)]
            self._apply(b, mirrored, [2 * lanes - 1])
        self._for_parts(b, "clean", half)
        b.ret()

    def define_clean(self) -> None:
        """Sort a bitonic block of one or more tiles. Each pass over memory applies two layers if it can."""
        b, _, (length, _, start, size) = self._function(".clean", edge=POINTER, first=INT64, size=INT64)
        lanes = self.lanes

        def split(parts: int) -> Value:
            part = b.op("lshr", size, parts.bit_length() - 1)
            with b.loop(start, b.min(b.add(start, part), b.sub(length, part)), lanes) as step:
                positions = [b.add(step.counter, b.mul(part, n)) for n in range(parts)]
                self._apply(b, positions, [lanes * mask for mask in _halving(parts)])
            return part

        with b.when(b.compare(size, "sgt", 4 * self.tile), returns=True):
            self._for_parts(b, "clean", split(4))
            b.ret()
        for parts in (2, 4):
            with b.when(b.compare(size, "eq", parts * self.tile)):
                split(parts)
        with b.loop(start, b.min(b.add(start, size), length), self.tile) as tile:
            positions = [b.add(tile.counter, first) for first in range(0, self.tile, lanes)]
            self._apply(b, positions, list(_halving(self.tile)))
        b.ret()
