"""The frame: 64-bit words on the program's stack, through which its kernels get their operands."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from symgraph_codegen.ir.loops import Buffer, Loops
from symgraph_codegen.ir.sizes import Symbol
from symgraph_codegen.ir.sizing import Sizing
from symgraph_codegen.ir.stages import Stage


class Frame:
    """It starts with a copy of the given sizes, so `compute_sizes` can treat its own table as a frame."""

    def __init__(self, tree: Loops, sizing: Sizing, arrays: Sequence[Stage]) -> None:
        self.symbols: dict[Symbol, int] = {symbol: word for word, symbol in enumerate(sizing.given)}
        self.size = len(self.symbols)
        self.hooks, self.workspace = self._new_word(), self._new_word()
        # Each buffer lies at a literal offset from the address in some word.
        self.buffers: dict[Buffer, tuple[int, int]] = {
            tree.external[x]: (self._new_word(), 0) for x in arrays
        }
        self.slots = [
            (self.workspace, offset) if isinstance(offset, int) else (self._new_word(), 0)
            for offset in sizing.offsets
        ]
        self.buffers |= {buffer: self.slots[slot] for buffer, slot in tree.arena.items()}
        self.buffers |= {buffer: (self._new_word(), 0) for buffer in sizing.blocks}
        self.capacities = {buffer: self._new_word() for buffer in sizing.blocks}  # in elements
        self.operands = range(0)  # the words that give a shared function the buffers of its present call

    def reserve_operands(self, count: int) -> None:
        self.operands = range(self.size, self.size + count)
        self.size += count

    @contextmanager
    def as_operands(self, starts: Mapping[Buffer, int], words: Sequence[int]) -> Iterator[None]:
        """Code that is emitted inside the block finds these elements at these words."""
        own = {buffer: self.buffers[buffer] for buffer in starts}
        for (buffer, start), word in zip(starts.items(), words, strict=False):
            self.buffers[buffer] = word, -start * buffer.dtype.itemsize
        yield
        self.buffers |= own

    def word_of(self, symbol: Symbol) -> int:
        if symbol not in self.symbols:
            self.symbols[symbol] = self._new_word()
        return self.symbols[symbol]

    def _new_word(self) -> int:
        self.size += 1
        return self.size - 1
