"""Each fault that the random programs found, made small."""

import symgraph as sg
import symgraph.tensor as T
from codegen.llvm import program
from tests.helpers import assert_matches_oracle


def test_a_cold_kernel_with_a_constant_mask_compiles(instruction_set, monkeypatch, rng):
    monkeypatch.setattr(program, "_LONG_WORK", 1)
    monkeypatch.setattr(program, "_COLD_SHARE", 2)
    with sg.config.change_flags(parallel_work=128):
        assert_matches_oracle(lambda x: T.all(x > 0.001, (0, 2)), rng.random((40, 5, 301)))
