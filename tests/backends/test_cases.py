"""The inputs that break compilers, in these modes."""

import inspect

from tests import test_cases
from tests.backends.conftest import in_each_mode

_CASES = [
    name
    for name, case in vars(test_cases).items()
    if name.startswith("test_")
    and name != "test_depth"
    and list(inspect.signature(case).parameters) == ["mode"]
]


@in_each_mode("name", _CASES, 8)
def test_case(name, mode):
    getattr(test_cases, name)(mode)


def test_the_small_sizes_of_the_large_cases(mode):
    test_cases.test_nan_wins_reductions(mode, 100)
    test_cases.test_an_update_reads_itself(mode, 9)
