"""What a program is compiled and called under. None of it may change a result."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

import symgraph as sg
from symgraph.compile.resources import disk_cache
from symgraph_codegen import target
from symgraph_codegen.backends.llvm import backend
from symgraph_codegen.backends.llvm.builder import Builder
from symgraph_codegen.backends.llvm.linker import Linker
from symgraph_codegen.dtypes import INT64
from tests.fuzz import exported

# The compiler finds AVX-512 in this list and plans for it. LLVM obeys the last word, and splits the vectors.
_SPLIT = "+avx2,+fma,+f16c,+avx512bw,-avx512f"
# For each: the feature that the host needs, then the target's processor, features and tuning.
_MACHINES = {
    "avx2": ("avx2", "haswell", "+avx2,+fma", ""),
    "sse2": ("sse2", "x86-64", "+sse2", ""),
    "Intel's AVX-512": ("avx2", "haswell", _SPLIT, "skylake-avx512"),
    "Zen 4's AVX-512": ("avx2", "haswell", _SPLIT, "znver4"),
}

# With these, small arrays take the paths of large ones.
_SHRUNK = {
    "cached_elements": 32,
    "expansion_factor": 2,
    "min_matmul_work": 64,
    "min_piece_width": 2,
    "min_panel_reuse": 1,
    "min_panel_work": 200,
    "min_packed_elements": 32,
    "min_triangle_side": 2,
    "min_item_run_bytes": 0,
    "kept_stream_passes": 0.01,
    "max_item_elements": 64,
    "min_winograd_work": 200,
    "min_winograd_channels": 2,
    "max_winograd_share": 1e9,
    "winograd_channels": 8,
    "winograd_tiles": 4,
    "winograd_split": (4, 4),
    "min_planar_work": 100,
    "planar_patch": 20,
    "block_elements": 64,
    "conflicting_stride": 8,
    "rows_per_partial": 4,
    "polled_work": 1000,
    "long_call_work": 1000,
    "cold_share": 0.5,
    "min_shared_statements": 1,
    "min_early_values": 250,
    "min_shared_operations": 1,
    "max_function_values": 30,
    "min_one_pass_length": 2,
    "one_pass_cost": 0,
    "far_bytes": 0,
    "unrolled_sort": 3,
    "min_planned_work": 0,
    "min_layout_gain": 0.8,
    "min_short_rows": 4,
    "min_rows_to_unroll": 8,
    "min_private_tables": 0,
    "min_split_elements": 0,
    "min_split_vectors": 0,
    "min_fission_elements": 0,
    "min_fission_iterations": 0,
    "min_part_latency": 4,
    "min_fission_gain": 0.6,
    "strip_bytes": 64,
    "max_border_share": 0.5,
    "max_fused_pieces": 3,
    "min_sparsity": 2,
    "min_one_hot": 2,
    "min_sorted_per_pick": 2,
    "min_saved_work": 0,
    "min_turned_rows": 2,
    "moved_element_cost": 0,
}
# These inline or store every stage for which the scheduler has the choice.
_PLACEMENTS = {
    "free": {},
    "inline": {"recomputation_bias": 1 << 60},
    "stored": {"max_inline_cost": -1},
}


@dataclass
class Conditions:
    mode: str
    instructions: str
    placement: str
    is_shrunk: bool
    threads: int
    checks_memory: bool
    is_symbolic: bool

    @staticmethod
    def drawn(b, mode):
        host = target.host()
        sets = ["host", "host", "avx2", "sse2"] * 4
        sets += [] if mode == "export" else ["Intel's AVX-512", "Zen 4's AVX-512"]  # it asks the processor
        sets = [name for name in sets if name == "host" or host.has(_MACHINES[name][0])]
        where = b.pick(["free", "free", "inline", "stored"])
        return Conditions(
            mode, b.pick(sets), where, not b.one_in(3), b.pick([2, 1, 3]), not b.one_in(3), b.one_in(3)
        )

    def function(self, inputs, outputs, updates):
        if self.mode == "export":
            return exported.function(inputs, outputs, updates, self.threads)
        return sg.function(inputs, outputs, self.mode, updates, on_unused_input="ignore")

    @contextmanager
    def applied(self):
        machine = target.host()
        if self.instructions != "host":
            _, cpu, features, tuning = _MACHINES[self.instructions]
            machine = target.Target(machine.triple, cpu, features, tuning=tuning)
        linker = Linker(machine, disk_cache())  # no threshold changes a shared routine, so compile each once
        machine = machine.tuned(**_PLACEMENTS[self.placement], **(_SHRUNK if self.is_shrunk else {}))
        settings = {"num_threads": self.threads, "check_memory": self.checks_memory, "cache_bytes": 0}
        settings["parallel_work"] = 1 << (7 if self.is_shrunk else 18)
        with (
            sg.config.change_flags(**settings),
            mock.patch.object(target, "host", lambda: machine),
            mock.patch.object(backend, "Linker", lambda target, cache: linker),
            mock.patch.object(Builder, "load", _split_load if machine.features == _SPLIT else _load),
        ):
            yield


_load = Builder.load


def _split_load(b, pointer, dtype=INT64, lanes=1, mask=None):
    """Code for AVX-512 has masks with constant lanes. For AVX2, LLVM 22 may load those lanes all the same."""
    if mask and lanes > 1:
        never = b.compare(b.emit('call i64 asm "", "=r,0"(i64 0)', INT64), "ne", 0)
        mask = b.op("xor", b.splat(mask, lanes), b.splat(never, lanes))
    return _load(b, pointer, dtype, lanes, mask)


def _unaligned(array):
    result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    result[...] = array
    return result


def _read_only(array):
    result = array.copy()
    result.flags.writeable = False
    return result


# The same values, held in other ways.
LAYOUTS = {
    "plain": np.copy,
    "Fortran": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.stack([x, x], axis=-1)[..., 0],
    "reversed": lambda x: np.asarray(np.flip(np.flip(x).copy())),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "read-only": _read_only,
}
