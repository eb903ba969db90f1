import doctest
import re
from pathlib import Path

import pytest

import symgraph as sg
import symgraph.tensor as T

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/reference.md"])
def test_the_examples_run(page):
    failed, attempted = doctest.testfile(
        str(ROOT / page), module_relative=False, optionflags=doctest.ELLIPSIS
    )
    assert (failed, attempted > 0) == (0, True)


def test_the_reference_names_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text()))
    public = {name for module in (sg, sg.gradient, T, T.nnet, T.signal.pool) for name in module.__all__}
    assert public - words - set(T.constructors.__all__) == set()
